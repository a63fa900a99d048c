"""What lets CPU code run on a GPU, checked without one. `meta` stands in for the other device."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from distsgda.problems.devices import REPEATABLE, OnDevice


def test_new_and_closed_over_tensors_come_to_the_device():
    weights, rows = torch.ones(3), torch.ones(2, 3, device="meta")
    with pytest.raises(RuntimeError, match="device"):
        rows * weights
    with OnDevice(torch.device("meta")):
        found = [rows * weights, rows + torch.from_numpy(np.ones(3)), torch.zeros(()), torch.eye(2)]
        named = torch.zeros(2, device="cpu")
        with pytest.raises(RuntimeError, match=r"broadcast|size"):
            rows * torch.from_numpy(np.ones(4))
    assert all(tensor.is_meta for tensor in found) and named.is_cpu and weights.is_cpu


@pytest.mark.parametrize(
    ("name", "shape", "size"),
    [
        ("adaptive_avg_pool1d", (2, 7), 3),
        ("adaptive_avg_pool2d", (2, 3, 7, 5), (4, None)),
        ("adaptive_avg_pool2d", (3, 2, 3), 7),
        ("adaptive_avg_pool3d", (1, 2, 5, 4, 7), (2, 3, 4)),
        ("adaptive_max_pool1d", (2, 2, 7), 3),
        ("adaptive_max_pool2d", (2, 3, 7, 5), (4, 2)),
        ("max_pool3d", (2, 4, 5, 6), 2),
    ],
)
def test_repeatable_pooling_has_the_values_and_gradients_of_torchs(name, shape, size):
    pool, generator = getattr(functional, name), torch.Generator().manual_seed(0)
    rows = torch.randn(shape, generator=generator, dtype=torch.float64, requires_grad=True)
    found, expected = REPEATABLE[pool](pool, rows, size), pool(rows, size)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(t.sin().sum(), rows) for t in (found, expected))
    )
