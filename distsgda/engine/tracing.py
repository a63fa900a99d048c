"""Record a local step as a graph of tensor operations, which the fast engines rewrite."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from distsgda import _torch
from distsgda._torch import pytree
from distsgda.errors import DistsgdaError, raise_if_out_of_memory

aten = torch.ops.aten
BATCH_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default)
_UNDECLARED_VIEWS = (
    _torch.UNSAFE_VIEW,
    aten.unsafe_split.Tensor,
    aten.unsafe_split_with_sizes.default,
)
_FOR_VMAP = {aten.div.out: lambda top, bottom, *, out: out.copy_(top / bottom)}
"""vmap has no rule for the `out=` form, which spectral norm uses."""
DRAWS = "it draws its own random numbers"
READS_VALUES = "it reads the values of tensors in Python, as in `if`, .item() or len(h[mask])"
SHAPES_VARY = "it uses a shape that depends on the data, as a boolean mask gives"

MATCHES_SHAPES = "it combines a shape that depends on the data with another, as of a second mask"


class Untraceable(DistsgdaError, Exception):
    """The step cannot be replayed from a graph. The message completes "…, because"."""

    is_shared = True


@contextmanager
def transforming() -> Iterator[None]:
    """Turns a failure into `Untraceable`: the plain step has run, so the fast path is at fault."""
    with warnings.catch_warnings(action="ignore"):
        try:
            yield
        except Untraceable:
            raise
        except Exception as error:
            raise_if_out_of_memory(error)
            cause = str(error).partition("\n")[0][:120]
            raise Untraceable(f"torch could not transform it ({cause})") from error


def trace(function: Callable[..., Any], *arguments: Any, **options: Any) -> GraphModule:
    """A graph that takes the tensors nested in `arguments` as one flat list."""
    tensors, nesting = pytree.tree_flatten(arguments)

    def flat(*inputs: Tensor) -> Any:
        return function(*pytree.tree_unflatten(list(inputs), nesting))

    with _quiet():
        graph = _torch.make_fx(flat, **options)(*tensors)
    for node in list(graph.graph.nodes):
        if node.target in (aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(node.args[0])
    for node in reversed(graph.graph.nodes):
        if getattr(node.target, "namespace", None) == "profiler":  # As DataParallel leaves.
            graph.graph.erase_node(node)
    return tidied(graph)


def trace_step(step: Callable[..., Any], leaves: list[Tensor], *others: Any) -> GraphModule:
    """Trace on tensors without values, so that no value of the example can be baked in."""
    options = _torch.WITHOUT_VALUES
    try:
        graph = trace(step, leaves, *others, decomposition_table=_FOR_VMAP, **options)
    except (_torch.GuardOnDataDependentSymNode, _torch.DataDependentOutputException) as error:
        raise Untraceable(READS_VALUES) from error
    except _torch.DynamicOutputShapeException as error:
        raise Untraceable(SHAPES_VARY) from error
    homes = {_home(node) for node in graph.graph.find_nodes(op="placeholder")[: len(leaves)]}
    changed = set()
    for node in graph.graph.nodes:
        _check_replayable(node)
        changed |= {_home(target) for target in written_by(node)}
    if _torch.assumes_sizes(graph):  # Broadcasting would go another way if one of them were 1.
        raise Untraceable(MATCHES_SHAPES)
    if changed & homes:
        # As an embedding's max_norm does. The step then goes on from the changed copies.
        return trace_step(lambda own, *rest: step([*map(torch.clone, own)], *rest), leaves, *others)
    for node in graph.graph.find_nodes(op="call_function", target=aten.view.default):
        if _home(node) not in changed:  # The strides in a stack may not allow the view.
            node.target = aten.reshape.default
    _copy_views(graph, homes)
    return tidied(graph)


def require_stackable(step: GraphModule) -> None:
    """Raise `Untraceable` for a step that can be replayed only for one replica at a time."""
    for node in step.graph.nodes:
        if _has_unknown_shape(node):
            raise Untraceable(SHAPES_VARY)
        if node.target is aten.mkldnn_rnn_layer.default:
            raise Untraceable("torch's float32 LSTM takes one set of weights at a time")


def tidied(graph: GraphModule) -> GraphModule:
    """The graph without its dead code, recompiled."""
    # Batch norm updates its running statistics, though its schema does not say so.
    graph.graph.eliminate_dead_code(
        lambda node: node.is_impure() or (node.target in BATCH_NORMS and node.args[5] is True)
    )
    graph.recompile()
    return graph


def is_random(operator: Any, args: Sequence[Any]) -> bool:
    """Whether a call draws. Attention kernels are tagged as random even when their dropout is 0."""
    return torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ()) and (
        "attention" not in str(operator) or any(isinstance(p, float) and p > 0 for p in args)
    )


def written_by(node: Node) -> list[Node]:
    """The arguments that a node's operator changes in place."""
    declared = _torch.declared_arguments(node.target)
    given = dict(zip((each.name for each in declared), node.args, strict=False)) | node.kwargs
    written = [given.get(each.name) for each in declared if each.is_write]
    return [target for target in pytree.tree_leaves(written) if isinstance(target, Node)]


def base_of(node: Node) -> Node:
    """The node whose memory this one may be a view of."""
    while node.all_input_nodes and (
        getattr(node.target, "is_view", True) or node.target in _UNDECLARED_VIEWS
    ):
        node = node.all_input_nodes[0]
    return node


def _check_replayable(node: Node) -> None:
    tags = getattr(node.target, "tags", ())
    if is_random(node.target, node.args):
        raise Untraceable(DRAWS)
    if torch.Tag.data_dependent_output in tags:
        raise Untraceable(READS_VALUES)


def _home(node: Node) -> int:
    """Nodes with the same home are views of one tensor."""
    return _torch.storage_id(node.meta["val"])


def _copy_views(step: GraphModule, homes: set[int]) -> None:
    """A new value that is a view of an old one would change as the new values are stored."""
    graph = step.graph
    output = graph.output_node()
    for value in output.all_input_nodes:
        if value.op != "placeholder" and _home(value) in homes:
            with graph.inserting_before(output):
                copy = graph.call_function(aten.clone.default, (value,))
            copy.meta["val"] = value.meta["val"]
            output.replace_input_with(value, copy)


def _has_unknown_shape(node: Node) -> bool:
    results = [
        value for value in pytree.tree_leaves(node.meta.get("val")) if isinstance(value, Tensor)
    ]
    return any(not isinstance(size, int) for result in results for size in result.shape)


@contextmanager
def _quiet() -> Iterator[None]:
    """Torch logs a failed trace with a stack dump."""
    previous = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(previous)


METHODS = {
    *("add", "add_", "bmm", "clone", "copy_", "div", "expand", "mul", "neg", "permute", "pow"),
    *("select", "squeeze", "sub", "sub_", "sum", "t", "transpose", "unsqueeze", "view"),
}
"""Operators whose tensor method takes the same arguments."""


def as_function(module: GraphModule) -> Callable[..., object]:
    """A graph as a function that calls tensor methods, at half the cost of `torch.ops`."""
    graph = copy.deepcopy(module.graph)
    inputs, constants = graph.find_nodes(op="placeholder"), []
    for node in list(graph.nodes):
        name = getattr(getattr(node.target, "overloadpacket", None), "__name__", None)
        if name in METHODS and node.args[0] in node.all_input_nodes:
            node.op, node.target = "call_method", name
        elif node.op == "get_attr":  # Looking it up in the module costs as much as an operation.
            constants.append(attrgetter(node.target)(module))
            with graph.inserting_before(inputs[0]):
                node.replace_all_uses_with(graph.placeholder(f"constant{len(constants)}"))
            graph.erase_node(node)
    return partial(GraphModule(module, graph).forward, *constants)
