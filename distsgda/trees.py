"""Nested tuples, lists and dicts of tensors."""

from distsgda._torch import pytree

flatten, unflatten = pytree.tree_flatten, pytree.tree_unflatten
leaves, map = pytree.tree_leaves, pytree.tree_map
