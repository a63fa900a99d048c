"""The probe: a few numbers that today's code computes for a run, stored to notice a change.

The code's fingerprint misses constants that come from the environment or a file, and edits to
distsgda itself. Whatever changes a step or a metric changes the probe. Run folders keep it, so an
entry must go on being computed as it is here: for another computation, add another entry.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distsgda import randomness
from distsgda.algorithms.optimizers import OPTIMIZER_STATE
from distsgda.config import Config
from distsgda.data import Shards
from distsgda.engine.draws import Draws
from distsgda.engine.hook_runner import try_hooks
from distsgda.engine.stack import RULE_STATE, Z
from distsgda.engine.step import LocalStep
from distsgda.seeding import seed_globals
from distsgda.topology import Network

Probe = dict[str, list[float]]
"""For each part of the run, the error that rounding may cause, and then the numbers."""

STEPS, ROWS = 3, 64
KEYED = "keyed draws"
ROUNDING = {"float32": 2e-5, "float64": 1e-10}
NETWORK_ROUNDING = {"float32": 2e-2, "float64": 1e-6}
"""For a network's steps: rounding can put a unit on the other side of a ReLU."""


def take_probe(
    config: Config, step: LocalStep, shards: Shards, network: Network, draws: Draws
) -> Probe:
    """The probe of the first replica in `draws`. Rank 0's is the same in every layout."""
    functional, rounding = step.functional, ROUNDING[config.dtype]
    problem = functional.problem
    size = int(shards.sizes[0, 0])
    rows = shards.rows[0, 0, : min(size, ROWS)]
    batch = shards.table.take(torch.from_numpy(rows))
    keys = randomness.keys(0, randomness.Stream.EVALUATION, np.arange(len(rows)))
    noise = functional.noise(keys)
    steps = [
        (shards.table.take(drawn[0][0, : draws.row_counts[0]]), given.of(0))
        for drawn, given in draws.between(0, STEPS)
    ]

    # Gradients often vanish at the start itself, and Adam would magnify rounding from a state of 0.
    start, buffers = functional.unpack(functional.start_model())
    with functional.running():
        z = functional.project(
            start.map(lambda t: t + 0.01 * _pattern(t) * torch.where(t == 0, 1, t))
        )
        far = _sketch(functional.project(z.map(lambda t: 1e3 * _pattern(t))).tensors(), rounding)
    leaves = []
    for name, slot in step.step_slots.items():
        row = functional.start.new_zeros(slot.packing.width) if slot.start is None else slot.start
        tensors = functional.ordered(z) if name == Z else slot.packing.views(row).values()
        is_state = name.startswith((RULE_STATE, OPTIMIZER_STATE))
        leaves += [tensor + 1e-6 * is_state for tensor in tensors]
    seed_globals(0)
    for arguments in steps:
        leaves = [leaf.detach() for leaf in step(leaves, *arguments)]
    leaves = try_hooks(config, step, leaves, rounds=(1, 60))  # Most periods divide the second.
    moved = functional.point(leaves[: len(functional.trained.spans)]) - z

    seed_globals(0)
    with functional.evaluating():
        values = {"objective": functional.call(problem.loss, z, buffers, batch, *noise)}
        if problem.metrics:
            values |= functional.call(problem.metrics, z, buffers, batch, *noise)
        if scores := problem.scores:
            values["scores"] = functional.call(lambda x, _: scores(x, batch)[0], z, buffers)

    is_network = not all(isinstance(player, Mapping) for player in (problem.x, problem.y))
    loose = NETWORK_ROUNDING[config.dtype] if is_network else 10 * rounding
    floor = 8 * torch.finfo(functional.dtype).eps * _sketch(z.tensors(), 0)[1]
    workers = _pattern(torch.zeros(network.workers, dtype=torch.float64)).numpy()
    return {
        "shards": _sketch([size, shards.origin[rows]], 1e-12),
        "mixing": _sketch([network.matrix(1) @ workers], 1e-9),
        "learning rates": _sketch([step.rates(np.arange(100) ** 2)], 1e-12),
        **{name: _sketch([value], rounding, rounding / 10) for name, value in values.items()},
        "projection": far,
        KEYED: [0.0, float(step.is_keyed)],  # Other masks may move the first steps too little.
        f"first steps of x on {functional.device.type}": _sketch([*moved.x.values()], loose, floor),
        f"first steps of y on {functional.device.type}": _sketch([*moved.y.values()], loose, floor),
    }


def has_keyed_draws(stored: Mapping[str, Any]) -> bool:
    """Whether the run of a summary or a manifest drew torch's random numbers by key."""
    return any((stored.get("probe") or {}).get(KEYED, ()))


def changed_entry(stored: Mapping[str, Sequence[Any]], probe: Probe) -> str | None:
    """The first entry in which two probes differ by more than rounding.

    Steps on different kinds of device are not compared, since torch's generators differ there.
    """
    for name in filter(probe.__contains__, stored):
        (error, *old), (_, *new) = np.array([stored[name], probe[name]], float)
        if not np.allclose(old, new, rtol=0, atol=np.nan_to_num(error), equal_nan=True):
            return name
    return None


def _sketch(parts: Sequence[Any], rounding: float, floor: float = 0.0) -> list[float]:
    """The error allowed, the norm of some arrays, and their product with a fixed pattern."""
    tensors = [torch.as_tensor(part).detach() for part in parts]
    norm = sum(float(t.double().square().sum()) for t in tensors) ** 0.5
    product = sum(float((t.double() * _pattern(t)).sum()) for t in tensors)
    return [rounding * norm + floor, norm, product]


def _pattern(like: Tensor) -> Tensor:
    """Fixed numbers between -0.5 and 0.5, which follow no order."""
    places = torch.arange(1, like.numel() + 1, dtype=torch.float64)
    values = places.square_().mul_(0.6180339887498949).frac_().sub_(0.5)
    dtype = like.dtype if like.is_floating_point() else torch.float64
    return values.view(like.shape).to(like.device, dtype)
