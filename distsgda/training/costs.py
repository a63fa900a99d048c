"""Rough costs of a run's settings.

How work is cut up affects rounding, so it follows from these and never from a clock.
"""

import math

import torch
from torch import Tensor

from distsgda import trees
from distsgda.training.experiment import Experiment

# Seconds on one core.
PER_MULTIPLY, PER_BYTE, PER_SORTED_ROW = 2e-11, 1e-10, 1e-8
PER_REPLICA_STEP, PER_CALL, PER_COMPILED_CALL = 6e-8, 2e-4, 2e-6
PER_MESSAGE, PER_FORK = 5e-4, 0.05
UNCOMPILED = 6
"""How many times longer a replica's step takes in a stack that is not compiled."""
BOUND_BYTES_PER_STEP = 200
"""The proved bounds work on all the steps of a round at once."""


def most_held(experiment: Experiment) -> int:
    """Workers in a process."""
    return math.ceil(experiment.layout.workers / experiment.layout.parts)


def step_seconds(experiment: Experiment) -> float:
    """For one replica."""
    return PER_REPLICA_STEP + 3 * PER_MULTIPLY * multiplies(experiment) * batch_size(experiment)


def multiplies(experiment: Experiment) -> int:
    """For one sample. A weight with more than two axes is a kernel, used all over the image."""
    entries = sum(leaf.numel() for leaf in _first_row(experiment))
    shapes = experiment.game.trained.shapes.values()
    return sum(shape.numel() * (entries if len(shape) > 2 else 1) for shape in shapes)


def replicate_bytes(experiment: Experiment) -> int:
    """Of one replicate in a process, while it steps."""
    replica = model_bytes(experiment) + batch_bytes(experiment)
    return replica * most_held(experiment) * len(experiment.layout.sides)


def model_bytes(experiment: Experiment) -> int:
    """The bytes of one replica's model, with its rule's state and its running average."""
    config, game = experiment.config, experiment.game
    models = len(experiment.step.slots) - 1 + 2 * bool(config.average)
    models += 6 * (config.compression.name == "topk")
    return models * game.start.nbytes + game.start_buffers.nbytes


def batch_bytes(experiment: Experiment) -> int:
    """The bytes of one replica's batch and its noise, with the copies that a step makes."""
    game, row = experiment.game, sum(leaf.nbytes for leaf in _first_row(experiment))
    noise = math.prod(game.problem.noise.shape) * game.dtype.itemsize if game.problem.noise else 0
    return 3 * (row + noise) * batch_size(experiment)


def waiting_bytes(experiment: Experiment) -> int:
    """The bytes that a replicate keeps in memory between its turns: worker averages and keys."""
    averages = 2 * len(experiment.layout.sides) * experiment.game.start.nbytes
    return averages + 64 * most_held(experiment)


def batch_size(experiment: Experiment) -> int:
    size = experiment.config.batch_size
    return experiment.shards.rows.shape[-1] if size == "full" else int(size)


def _first_row(experiment: Experiment) -> list[Tensor]:
    return trees.leaves(experiment.shards.table.take(torch.tensor([0])))
