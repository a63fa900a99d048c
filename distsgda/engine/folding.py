"""Constant folding for the uncompiled kernel, in which each operation is a call from Python.

A compiler does this for itself. No rewrite changes a value.
"""

import copy
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from distsgda.engine.tracing import BATCH_NORMS, aten, base_of, tidied, written_by

_FILLS = (aten.ones_like, aten.zeros_like, aten.full_like, aten.new_ones, aten.new_zeros)
"""They read only the shape of their argument, such as the loss, whose value nothing else needs."""
_WITH_TENSORS = {aten.add: aten.add.Tensor, aten.sub: aten.sub.Tensor, aten.mul: aten.mul.Tensor}
_IN_PLACE = {aten.add.Tensor: aten.add_.Tensor, aten.sub.Tensor: aten.sub_.Tensor}


def folded(kernel: GraphModule) -> GraphModule:
    """A copy of the kernel without its constant and needless operations."""
    module = GraphModule(kernel, copy.deepcopy(kernel.graph))
    folder = _Folder(module)
    for node in list(module.graph.nodes):
        if node.op == "call_function" and isinstance(node.meta.get("val"), Tensor):
            folder.fold(node)
    for store in tidied(module).graph.find_nodes(op="call_function", target=aten.copy_.default):
        _update_in_place(module.graph, store)
    for node in module.graph.find_nodes(op="call_function", target=aten.index.Tensor):
        if len(node.args[1]) == 1 and all(n.op == "placeholder" for n in node.all_input_nodes):
            node.target = _rows_of_table
    return tidied(module)


class _Folder:
    """Folds a graph's nodes one by one, and remembers the constants found."""

    def __init__(self, module: GraphModule) -> None:
        self.module, self.graph = module, module.graph
        self.constants: dict[Node, Tensor] = {}
        if not self.graph.find_nodes(op="placeholder")[0].meta["val"].is_cpu:
            # A tensor that the loss closes over is then copied to the GPU once, and not each step.
            for node in self.graph.find_nodes(op="get_attr"):
                if (value := attrgetter(node.target)(module)).is_cpu:
                    self.constants[node] = value.detach()
        self.changing: set[Node] = set()
        """A tensor that is written to must be made anew in each step, and share no memory."""
        for node in self.graph.nodes:
            statistics = node.args[3:5] if node.target in BATCH_NORMS else ()
            if targets := [*written_by(node), *filter(None, statistics)]:
                self.changing |= {node, *map(base_of, targets)}

    def fold(self, node: Node) -> None:
        if base_of(node) in self.changing:
            return
        with self.graph.inserting_before(node):
            if (same := self._evaluated(node) or self._bypassed(node)) is not None:
                node.replace_all_uses_with(same)
            else:
                self._wrap_number(node)

    def _evaluated(self, node: Node) -> Node | None:
        if _kind(node) in _FILLS:
            known = {source: _blank(source.meta["val"]) for source in node.all_input_nodes}
        elif all(source in self.constants for source in node.all_input_nodes):
            known = self.constants
        else:
            return None
        args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
        return self._constant(node.target(*args, **kwargs))  # type: ignore[operator]

    def _bypassed(self, node: Node) -> Node | None:
        source, value = self._unchanged_operand(node), node.meta["val"]
        if not isinstance(source, Node) or base_of(source) in self.changing:
            return None
        given = source.meta["val"]
        if _form(given) != _form(value) or not value.is_contiguous():
            return None
        if given.shape == value.shape:
            return source
        view = self.graph.call_function(aten.view.default, (source, list(value.shape)))
        view.meta["val"] = value
        return view

    def _unchanged_operand(self, node: Node) -> Any:
        """An operand whose entries the result repeats, if it has as many."""
        kind = _kind(node)
        if kind in (aten.sum, aten.mean):
            return node.args[0]
        if kind in (aten.mul, aten.div, aten.pow) and not node.kwargs:
            if self._is_one(node.args[1]):
                return node.args[0]
            if kind is aten.mul and self._is_one(node.args[0]):
                return node.args[1]
        return None

    def _is_one(self, operand: Any) -> bool:
        if isinstance(operand, Node):
            return operand in self.constants and bool(self.constants[operand].eq(1).all())
        return operand == 1

    def _wrap_number(self, node: Node) -> None:
        """Or torch would make a tensor of the number, and cast it, in every call."""
        if _kind(node) not in _WITH_TENSORS or len(node.args) != 2:
            return
        (source, number), dtype = node.args, node.meta["val"].dtype
        if (
            isinstance(source, Node)
            and isinstance(number, int | float)
            and source.meta["val"].dtype == dtype in (torch.float32, torch.float64)
        ):
            node.target = _WITH_TENSORS[_kind(node)]
            node.update_arg(1, self._constant(torch.tensor(number, dtype=dtype)))

    def _constant(self, value: Tensor) -> Node:
        name = f"folded{len(self.constants)}"
        self.module.register_buffer(name, value)
        node = self.graph.get_attr(name)
        node.meta["val"] = self.constants[node] = value
        return node


def _update_in_place(graph: Graph, store: Node) -> None:
    """`leaf.copy_(leaf + term)` as `leaf.add_(term)`, if nothing reads the old leaf after that."""
    leaf, value = store.args[:2]
    assert isinstance(leaf, Node)
    if leaf.op != "placeholder" or not isinstance(value, Node) or value.target not in _IN_PLACE:
        return
    if value.args[0] is not leaf or len(value.users) > 1:
        return
    uses = [
        node
        for node in graph.nodes
        for source in node.all_input_nodes
        if node >= value and base_of(source) is leaf
    ]
    if uses == [value, store]:
        value.target = _IN_PLACE[value.target]
        graph.erase_node(store)


def _rows_of_table(column: Tensor, indices: list[Tensor]) -> Tensor:
    """index_select copies whole rows, several times quicker than indexing does."""
    (rows,) = indices
    return column.index_select(0, rows.flatten()).view(rows.shape + column.shape[1:])


def _kind(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.numel(), tensor.dtype, tensor.device, tensor.is_contiguous()


def _blank(like: Tensor) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
