"""The in-place engine, for large models, and the rewrite of a step's graph that it runs.

A step on a large layer is bound by memory traffic: forming the gradient, scaling it, subtracting
it and copying the result back are four passes. Wherever a new value is a linear combination
that includes the old one, we add the other terms to the old one directly. A term that is a
matrix product, as the gradient of a linear layer is, is then never stored. The rewrite sees only
operations, so it serves any loss and any rule.
"""

import copy
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import has_side_effect

from distsgda import _torch, products
from distsgda._torch import pytree
from distsgda.data.rows import Batch, Rows
from distsgda.engine.draws import Draw, Draws
from distsgda.engine.loop import Replica, SerialEngine
from distsgda.engine.stack import Stack
from distsgda.engine.step import StepInputs
from distsgda.engine.tracing import as_function, aten, base_of, tidied

BRIEF_OPERATION = 4e-6
"""Seconds. With shorter operations, threads lose more at the interpreter's lock than they gain."""


class InPlaceEngine(SerialEngine):
    """Steps one large model at a time on each core, so that it stays in the cache for a round."""

    name = "inplace"

    def __init__(self, step: GraphModule, stacks: Sequence[Stack], table: Rows) -> None:
        super().__init__(stacks, table)
        fused = in_place(step)
        self.graph, self.operations = as_function(fused), len(fused.graph.nodes)
        self.one_at_a_time = False
        threads = torch.get_num_threads()
        # A thread count set inside a thread applies to that thread alone.
        self.pool = (
            ThreadPoolExecutor(threads, __name__, initializer=torch.set_num_threads, initargs=(1,))
            if 1 < threads <= len(self.leaves)
            else None
        )

    def local_steps(self, steps: Iterable[Draw], draws: Draws, round: int) -> None:
        drawn = list(steps)

        @torch.inference_mode()
        def run(replica: Replica) -> float:
            began = time.thread_time()
            self.take_steps(self._apply, replica, drawn, draws)
            return (time.thread_time() - began) / len(drawn) / self.operations

        if self.pool is None:
            list(map(run, self.leaves))
        elif self.one_at_a_time:
            self.pool.submit(list, map(run, self.leaves)).result()
        else:  # A clock may decide this, since a replica has one thread either way.
            self.one_at_a_time = min(self.pool.map(run, self.leaves)) < BRIEF_OPERATION

    def _apply(self, leaves: Sequence[Tensor], batch: Batch, given: StepInputs) -> None:
        self.graph(*leaves, *pytree.tree_leaves(batch), *given.tensors())


@dataclass(frozen=True)
class Term:
    """A term of a linear combination: constant · Π scalars · node, perhaps transposed."""

    node: Node
    constant: float = 1.0
    scalars: tuple[Node, ...] = ()
    transposed: bool = False


def in_place(step: GraphModule) -> GraphModule:
    """Rewrite a graph that returns the new values of its first inputs, so that it stores them."""
    module = GraphModule(step, copy.deepcopy(step.graph))
    graph = module.graph
    _trim(graph)
    output = graph.output_node()
    inputs = graph.find_nodes(op="placeholder")
    values: list[Node] = list(output.args[0])  # type: ignore[arg-type]
    updates = {old: new for old, new in zip(inputs, values, strict=False) if new is not old}
    with graph.inserting_before(output):
        writer = _Writer(graph, set(updates))
        # Every operand is secured before the first write, since a write could change it.
        plans = {old: writer.secured(old, new) for old, new in updates.items()}
        for old, terms in plans.items():
            writer.store(old, terms)
    output.args = ((),)
    for node in graph.nodes:
        if node.target is aten.mm.default:
            node.target = products.product
        elif node.target is aten.addmm.default and not node.kwargs:
            node.target = products.affine
        elif node.target is aten.mkldnn_rnn_layer.default:
            node.target = _lstm_layer
    return tidied(module)


class _Writer:
    """Adds the nodes that update the old values in place."""

    def __init__(self, graph: Graph, written: set[Node]) -> None:
        self.graph, self.written = graph, written
        self.factors: dict[tuple[float | Node, ...], Node] = {}
        # Work that is put off to the end must not move past an operation that changes a tensor.
        self.movable: set[Node] = set()
        for node in reversed(graph.nodes):
            if _torch.is_mutating(node.target):
                break
            self.movable.add(node)

    def secured(self, old: Node, new: Node) -> list[Term]:
        """The terms of `new`, with `old` first if it is among them, and safe from every write."""
        terms = list(self._expand(Term(new)))
        own = [term for term in terms if term.node is old and not term.transposed]
        if len(own) != 1:
            return [Term(self._unaliased(new))]
        return own + [self._secured_term(term) for term in terms if term is not own[0]]

    def store(self, old: Node, terms: list[Term]) -> None:
        call = self.graph.call_function
        first, *others = terms
        if first.node is not old:
            call(aten.copy_.default, (old, first.node))
        elif first != Term(old):
            call(_scale, (old, self._factor(first)))
        for term in others:
            factor = self._factor(term)
            if term.node.target is _Deferred:
                call(_add_product, (old, *term.node.args, factor))
            else:
                call(_add, (old, term.node, factor))

    def _factor(self, term: Term) -> Node:
        """Most tensors share their factor, such as −lr, so it is worked out once."""
        parts: tuple[float | Node, ...] = term.constant, *term.scalars
        if parts not in self.factors:
            self.factors[parts] = self.graph.call_function(_multiplied, parts)
        return self.factors[parts]

    def _secured_term(self, term: Term) -> Term:
        def oriented(node: Node) -> Node:
            node = self._unaliased(node)
            return self.graph.call_function(aten.t.default, (node,)) if term.transposed else node

        node = term.node
        if node.target is aten.mm.default and self._is_private(node):
            factors: tuple[Node, ...] = node.args[:: -1 if term.transposed else 1]  # type: ignore[assignment]
            node = self.graph.call_function(_Deferred, tuple(map(oriented, factors)))
        else:
            node = oriented(node)
        return Term(node, term.constant, tuple(map(self._unaliased, term.scalars)))

    def _expand(self, term: Term) -> Iterator[Term]:
        parts = _parts(term) if self._is_private(term.node) else None
        if parts is None:
            yield term
        for part in parts or ():
            yield from self._expand(part)

    def _is_private(self, node: Node) -> bool:
        return len(node.users) == 1 and node in self.movable

    def _unaliased(self, node: Node) -> Node:
        if base_of(node) in self.written:
            return self.graph.call_function(aten.clone.default, (node,))
        return node


def _parts(term: Term) -> list[Term] | None:
    """The terms that a node is a linear combination of, or None if it is something else."""
    node, value = term.node, term.node.meta.get("val")
    if node.kwargs or not isinstance(value, Tensor):
        return None
    form = value.shape, value.dtype

    def alike(argument: object) -> bool:
        other = argument.meta.get("val") if isinstance(argument, Node) else None
        return isinstance(other, Tensor) and (other.shape, other.dtype) == form

    def part(argument: object, sign: float = 1.0) -> Term:
        assert isinstance(argument, Node)
        return replace(term, node=argument, constant=term.constant * sign)

    if node.target is aten.t.default:
        return [replace(part(node.args[0]), transposed=not term.transposed)]
    if node.target is aten.neg.default:
        return [part(node.args[0], -1)]
    if node.target in (aten.add.Tensor, aten.sub.Tensor) and all(map(alike, node.args)):
        return [part(node.args[0]), part(node.args[1], 1 if node.target is aten.add.Tensor else -1)]
    if node.target is aten.mul.Tensor and value.ndim > 0:
        for tensor, scalar in (node.args, node.args[::-1]):
            if alike(tensor) and isinstance(scalar, int | float):
                return [part(tensor, scalar)]
            if alike(tensor) and isinstance(scalar, Node) and scalar.meta["val"].ndim == 0:
                return [replace(part(tensor), scalars=(*term.scalars, scalar))]
    return None


@torch.enable_grad()
def _lstm_layer(*arguments: object) -> tuple[Tensor, ...]:
    """torch's float32 LSTM, which keeps what its gradient needs only if gradients are enabled."""
    return aten.mkldnn_rnn_layer.default(*arguments)


class _Deferred:
    """Marks the two factors of a product that is only ever added to something."""


def _multiplied(constant: float, *scalars: Tensor) -> float:
    return constant * math.prod(scalar.item() for scalar in scalars)


@has_side_effect
def _scale(target: Tensor, factor: float) -> None:
    target.mul_(factor)


@has_side_effect
def _add(target: Tensor, term: Tensor, factor: float) -> None:
    target.add_(term, alpha=factor)


_add_product = has_side_effect(products.add_product)


def _trim(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.slice.Tensor):
        _narrow_product(node)
    for node in graph.find_nodes(op="call_function", target=aten.t.default):
        (inner,) = node.all_input_nodes
        if inner.target is aten.t.default:
            node.replace_all_uses_with(inner.all_input_nodes[0])
    graph.eliminate_dead_code(lambda node: node.target is not aten.t.default)


def _narrow_product(rows: Node) -> None:
    """Form only the rows of a product that are used.

    A critic that sees real and generated samples in one batch needs no gradient for the real ones.
    """
    product, *span = rows.args
    assert isinstance(product, Node)
    if product.target is not aten.mm.default or len(product.users) > 1 or span[:1] != [0]:
        return
    with rows.graph.inserting_before(product):
        left = rows.graph.call_function(aten.slice.Tensor, (product.args[0], *span), rows.kwargs)
    product.update_arg(0, left)
    product.meta["val"] = rows.meta["val"]
    rows.replace_all_uses_with(product)
    rows.graph.erase_node(rows)
