"""The vectorised engine, which steps a whole stack with each operation."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from distsgda import _torch
from distsgda._torch import pytree
from distsgda.data.rows import Rows, take
from distsgda.engine.draws import Draw, Draws
from distsgda.engine.keyed import DrawsAhead
from distsgda.engine.loop import Engine
from distsgda.engine.stack import Stack
from distsgda.engine.step import REPLICA_AXES, StepInputs
from distsgda.engine.tracing import as_function, aten, tidied, trace
from distsgda.errors import raise_if_out_of_memory

Kernel = Callable[[list[Tensor]], object]
"""Takes a list of a stack's leaves, the table's columns, the rows drawn and what else is given."""
LARGE_CONSTANT = 2**14
"""Entries of a matrix that all replicas share, from which one product serves them all."""


class VectorisedEngine(Engine):
    """Runs a kernel for a whole stack: a traced graph as it is, or its compiled form."""

    def __init__(
        self, kernel: Kernel | GraphModule, ahead: DrawsAhead, stacks: Sequence[Stack], table: Rows
    ) -> None:
        self.ahead = ahead
        self.kernel, self.name = (
            kernel,
            "vectorised" if isinstance(kernel, GraphModule) else "compiled",
        )
        if isinstance(kernel, GraphModule):
            forward = as_function(kernel)
            self.kernel = lambda arguments: forward(*arguments)
        self.operands = [(*stack.leaves(), *pytree.tree_leaves(table.columns)) for stack in stacks]

    def local_steps(self, steps: Iterable[Draw], draws: Draws, round: int) -> None:
        kernel = self.kernel
        drawn: Iterable[tuple[Tensor, ...]] = repeat(())
        if self.ahead.calls:
            steps = list(steps)
            drawn = self.ahead([given.keys[0] for _, given in steps])
        # The sides take turns, so that the second finds the batch in the cache.
        for (rows, given), random in zip(steps, drawn, strict=False):
            shared = given.tensors() + random
            for operands, side_rows in zip(self.operands, rows, strict=True):
                kernel([*operands, side_rows, *shared])


def vectorise(step: GraphModule, stack: Stack, table: Rows, example: Draw) -> GraphModule:
    """Turn the graph of one replica's step into a kernel for a stack."""

    def one(leaves: list[Tensor], batch: Any, given: StepInputs) -> list[Tensor]:
        return step(*leaves, *pytree.tree_leaves(batch), *given.tensors())

    def whole(
        each: Any, leaves: list[Tensor], columns: Any, rows: Tensor, given: StepInputs
    ) -> tuple[()]:
        values = torch.vmap(each, (0, 0, REPLICA_AXES))(leaves, take(columns, rows), given)
        changes = [
            (leaf, value.clone() if source in inputs else value)
            for leaf, value, source, old in zip(leaves, values, outputs, inputs, strict=False)
            if source is not old
        ]
        for leaf, value in changes:
            leaf.copy_(value)
        return ()

    inputs = step.graph.find_nodes(op="placeholder")
    outputs: Sequence[object] = step.graph.output_node().args[0]  # type: ignore[assignment]
    # Tracing runs the step, so it gets stand-ins with the strides of the real leaves.
    leaves = [
        leaf.new_empty_strided(leaf.shape, leaf.stride()).copy_(leaf) for leaf in stack.leaves()
    ]
    arguments = leaves, table.columns, example.rows[0], example.given
    decompositions = {aten.bmm.default: _thin_bmm}
    try:
        kernel = trace(partial(whole, one), *arguments, decomposition_table=decompositions)
    except RuntimeError as error:
        raise_if_out_of_memory(error)
        # vmap cannot add each replica's term to one tensor, as in `total += term`.
        pure = torch.func.functionalize(one)
        kernel = trace(partial(whole, pure), *arguments, decomposition_table=decompositions)
    return _pruned(kernel)


def _thin_bmm(left: Tensor, right: Tensor) -> Tensor:
    """A batched dot or outer product as elementwise work, which is quicker and which fuses."""
    rows, inner, columns = *left.shape[1:], right.shape[2]
    # A frozen weight arrives expanded over the replicas, and would be copied for each.
    if right.stride(0) == 0 and inner * columns >= LARGE_CONSTANT:
        return left.reshape(-1, inner).mm(right[0]).view(-1, rows, columns)
    if left.stride(0) == 0 and rows * inner >= LARGE_CONSTANT:
        return _thin_bmm(right.mT, left.mT).mT.contiguous()
    if inner == 1:
        return left * right
    if columns == 1:
        return (left * right.mT).sum(-1, keepdim=True)
    if rows == 1:
        return (left.mT * right).sum(-2, keepdim=True)
    return NotImplemented


def _pruned(graph: GraphModule) -> GraphModule:
    """Drop the reshapes to the same shape that vmap leaves behind: each costs a call."""
    reshapes = (aten.view.default, _torch.UNSAFE_VIEW, aten.expand.default)
    for node in graph.graph.nodes:
        if node.target in reshapes and node.meta["val"].shape == node.args[0].meta["val"].shape:
            node.replace_all_uses_with(node.args[0])
    return tidied(graph)
