"""torch's private names are used in one module, and this torch has them all."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn

import distsgda
from distsgda import _torch

SOURCE = Path(distsgda.__file__).parent
OBJECTS = (nn.LSTM(1, 1), torch.ones(1), torch.ones(1).untyped_storage(), torch.ops.aten.add.Tensor)
PRIVATE = {name for o in OBJECTS for name in dir(o) if name[0] == "_" and name[-2:] != "__"}


def private_names(code):
    for node in ast.walk(ast.parse(code)):
        paths = []
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{a.name}".lstrip(".") for a in node.names]
        elif isinstance(node, ast.Attribute):
            paths = [ast.unparse(node)]
            if node.attr in PRIVATE and ast.unparse(node.value) != "self":
                yield paths[0]
        elif isinstance(node, ast.Constant) and node.value in PRIVATE:
            yield node.value
        for root, *parts in (path.split(".") for path in paths):
            if root in ("torch", "aten", "nn") and any(
                part == "experimental" or (part[0] == "_" and part[-2:] != "__") for part in parts
            ):
                yield ".".join([root, *parts])


def test_no_other_source_file_uses_a_private_name():
    found = {file.name: [*private_names(file.read_text())] for file in SOURCE.rglob("*.py")}
    assert {"torch.utils._pytree", "module._parameters", "_schema"} <= set(found.pop("_torch.py"))
    assert not {name: uses for name, uses in found.items() if uses}


@pytest.mark.parametrize("name", _torch.LAZY)
def test_torch_has_each_name_that_is_imported_late(name):
    assert getattr(_torch, name) is not None


def test_torch_still_describes_its_operators_and_modules_as_we_read_them():
    aten, layer = torch.ops.aten, nn.LSTM(1, 1)
    assert _torch.is_mutating(aten.add_.Tensor) and not _torch.is_mutating(aten.add.Tensor)
    assert _torch.overload_with_generator(aten.rand.default) is aten.rand.generator
    assert _torch.FLAT_WEIGHTS in vars(layer)
    assert _torch.tensor_stores(layer)[0]["weight_ih_l0"] is layer.weight_ih_l0
    assert torch.backends.mkldnn.is_available() == _torch.HAS_ONEDNN_LINEAR
