"""Take needless work out of one replica's step, as autograd has written it."""

from torch.fx import Graph, Node

from distsgda.engine.tracing import aten


def trim(graph: Graph) -> None:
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
