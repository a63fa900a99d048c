"""Steer Inductor to quicker loops for a stack's kernel. No hint changes what is computed."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from distsgda._torch import UNSAFE_INDEX, InductorChoices, MemoryDep, force_stride_order
from distsgda.engine.tracing import aten

WIDE_BROADCAST = 16
"""A value that is used this many times is worth storing."""


class FetchingFirst(InductorChoices):
    """The first pass over the rows drawn gets a loop of its own.

    It waits for memory, and in a short loop the processor fetches several replicas' rows at once.
    """

    @staticmethod
    def can_fuse_vertical(scheduler: Any, first: Any, second: Any, score: int) -> bool:
        reads = first.read_writes.reads
        looks_up = any(isinstance(read, MemoryDep) and read.is_indirect() for read in reads)
        return not (looks_up and first.is_reduction())


def add_hints(graph: Graph, tables: list[Node]) -> None:
    """`tables` are inputs that are only indexed, by the rows drawn.

    Inductor vectorises along the last axis that is contiguous in every operand. In a gradient's
    sum over the batch, that would be the batch, gathered one number at a time. So the rows drawn
    and their factors are stored with the replicas innermost, which leaves the features.
    """
    for lookup in [user for table in tables for user in table.users]:
        lookup.target = UNSAFE_INDEX  # Our own rows need no range check.
        rows = lookup.all_input_nodes[-1]
        if _value(lookup).ndim > _value(rows).ndim and _value(rows).shape[-1] > 1:
            _store(rows, lookup, reverse=True)
    for node in graph.nodes:
        if torch.Tag.pointwise not in getattr(node.target, "tags", ()):
            continue
        is_summed = [user.target for user in node.users] == [aten.sum.dim_IntList]
        for operand in node.all_input_nodes:
            value, result = _value(operand), _value(node)
            # A replica's factor would be worked out again for each weight that it scales.
            if value.ndim and 0 < value.numel() * WIDE_BROADCAST <= result.numel():
                _store(operand, node, reverse=is_summed and result.stride(-1) != 1)


def _store(operand: Node, user: Node, reverse: bool) -> None:
    """Have an operand written to memory, as it is laid out or with its axes in reverse."""
    value = _value(operand)
    strides = torch.empty(value.shape[::-1], device="meta").stride()[::-1]
    with user.graph.inserting_before(user):
        stored = user.graph.call_function(
            force_stride_order, (operand, strides if reverse else value.stride())
        )
    user.replace_input_with(operand, stored)


def _value(node: Node) -> Tensor:
    return node.meta["val"]
