"""Run a traced graph without compiling it."""

import copy
from collections.abc import Callable
from functools import partial
from operator import attrgetter

from torch.fx import GraphModule

METHODS = {
    *("add", "add_", "bmm", "clone", "copy_", "div", "expand", "mul", "neg", "permute", "pow"),
    *("select", "squeeze", "sub", "sub_", "sum", "t", "transpose", "unsqueeze", "view"),
}
"""Operators whose tensor method takes the same arguments."""


def as_function(module: GraphModule) -> Callable[..., object]:
    """On small tensors a method costs half of what the same call through `torch.ops` does."""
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
