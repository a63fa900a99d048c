"""Argument stability, the consensus error and the distance from the start, in every round.

They are all norms over a model's columns, so their squares add up over the chunks.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.linalg import vector_norm

from distsgda.distributed.chunks import Chunk, Chunks, Scratch
from distsgda.distributed.layout import Layout
from distsgda.distributed.shadow_group import ProcessGroups
from distsgda.problems.functional import FunctionalProblem

Series = dict[str, NDArray[np.float64]]
"""Metrics by name, each as [rounds, replicates]."""


def round_metrics(functional: FunctionalProblem, layout: Layout) -> list[str]:
    """The names of the metrics that `StabilityMeter` measures."""
    kinds = ["argument", "primal", "dual", "squared", "worker"]
    kinds += [f"layer/{layer}" for layer in functional.layers()]
    return [f"stability/{kind}" for kind in kinds if layout.paired] + [
        "consensus",
        "distance_from_start",
    ]


class StabilityMeter:
    """Compares the models on S with their twins on S′, with their mean, and with the start."""

    def __init__(
        self,
        functional: FunctionalProblem,
        groups: ProcessGroups,
        chunks: Chunks,
        lap: Callable[[str], None],
    ) -> None:
        """`lap(activity)` is told when mixing or measuring ends."""
        self.groups, self.layout, self.chunks, self.lap = groups, groups.layout, chunks, lap
        self.start, self.layers = functional.start, functional.layers()
        self.origin = functional.start
        """What `distance_from_start` is from. `start_from` makes it [replicates, 1, columns]."""
        self.names, self.scratch = round_metrics(functional, self.layout), Scratch(self.start)
        held = len(self.layout.held)
        self.norm_counts = [held, held, 1, len(self.layers)]
        """Of each worker's consensus error ‖zᵢ − z̄‖ before mixing, of its stability ‖zᵢ − zᵢ′‖
        after mixing, of ‖z̄ − z⁰‖, and of each layer's stability ‖z̄ − z̄′‖."""
        self._measurer = functools.cache(self._make_measurer)

    def begin(self, rounds: int, replicates: int) -> None:
        """Start a block of rounds."""
        self.squares = self.start.new_zeros(
            rounds, replicates, sum(self.norm_counts), dtype=torch.float64
        )
        self._done = 0

    def add(self, chunk: Chunk) -> None:
        """Take in a chunk that has just been mixed, unless a hook may still change it."""
        if not self.chunks.whole:
            self._measure_if_due(chunk)

    def update(self) -> None:
        """End a round, once its hooks have acted."""
        for chunk in self.chunks if self.chunks.whole else ():
            for buffer, models in zip(chunk.buffers()[1:], chunk.models, strict=True):
                buffer.read(models)
            self._measure_if_due(chunk)
        self._done += 1
        self.lap("mixing")

    def finish(self) -> Series:
        """The block's metrics. They are complete on rank 0 only."""
        self.chunks.add_other_shares(self.squares)
        if not self.groups.on_main:
            return {}
        workers = self.layout.workers
        squares = self.squares.split(self.norm_counts, -1)
        consensus_errors, worker_stability, from_start, layer_stability = squares
        sums = torch.stack([consensus_errors.sqrt().sum(-1), worker_stability.sqrt().sum(-1)])
        consensus, by_worker = self.groups.total_on_first(sums).cpu().numpy() / workers
        values = {
            "consensus": consensus,
            "distance_from_start": from_start[..., 0].sqrt().cpu().numpy(),
        }
        if self.layout.paired:
            summed = 1 if self.chunks.equal else workers
            values |= distances(self.layers, layer_stability.cpu().numpy() / summed**2)
            values["stability/worker"] = (
                values["stability/argument"] if self.chunks.equal else by_worker
            )
        return {name: values[name] for name in self.names}

    def _measure_if_due(self, chunk: Chunk) -> None:
        """Measure the chunk's copies if it has room for no more, or the block ends."""
        chunk.filled += 1
        if chunk.filled == chunk.depth or self._done + 1 == len(self.squares):
            self.lap("mixing")
            self._measurer(chunk, chunk.filled)(
                slice(self._done + 1 - chunk.filled, self._done + 1)
            )
            chunk.filled = 0
            self.lap("measuring")

    def _make_measurer(self, chunk: Chunk, filled: int) -> Callable[[slice], None]:
        """A function that adds the norms of a chunk's copies, which it overwrites, to some rounds.

        Views are made here, once: in a small model's round they cost more than the arithmetic.
        """
        groups, layout, columns = self.groups, self.layout, chunk.columns
        unmixed, mixed = chunk.before[:filled], [side[:filled] for side in chunk.after]
        first, width = columns.start, min(columns.stop, len(self.start)) - columns.start
        compares = layout.paired and (layout.part == 0 or not self.chunks.equal)
        if width <= 0 or not (groups.on_main or compares):  # Columns beyond z are buffers or state.
            return lambda rounds: None
        if (shadow := groups.shadow) and not groups.on_main:
            return lambda rounds: shadow.send(mixed[0])

        norms = unmixed.new_zeros(*unmixed.shape[:2], sum(self.norm_counts))
        by_kind = norms.split(self.norm_counts, -1)
        consensus_errors, worker_stability, from_start, layer_stability = by_kind
        mean = self.scratch("mean", *unmixed.shape[:2], 1, unmixed.shape[3])
        twin = self.scratch("twin", *mixed[0].shape) if groups.shadow else mixed[-1]
        mean_difference = mixed[0] if self.chunks.equal else mean
        start = self.origin[..., columns]
        unmixed_z, mixed_z, mean_z = (tensor[..., :width] for tensor in (unmixed, mixed[0], mean))
        layers = [
            (
                mean_difference[..., max(span.start - first, 0) : span.stop - first],
                layer_stability[..., i : i + 1],
            )
            for i, span in enumerate(self.layers.values())
            if span.stop > first and span.start < first + width
        ]

        def average(models: Tensor) -> None:
            groups.total(torch.sum(models, 2, keepdim=True, out=mean)).div_(layout.workers)

        def compare() -> None:
            if groups.shadow:
                groups.shadow.receive(twin)
            # Subtracting before averaging keeps the digits of a tiny distance between large models.
            mixed[0].sub_(twin)
            if not self.chunks.equal:
                vector_norm(mixed_z, dim=-1, out=worker_stability)
                groups.total_on_first(torch.sum(mixed[0], 2, keepdim=True, out=mean_difference))
            for layer, norm in layers:
                vector_norm(layer, dim=-1, out=norm)

        def measure(rounds: slice) -> None:
            if self.chunks.equal:
                mean.copy_(mixed[0])
            else:
                average(unmixed)
            unmixed.sub_(mean)
            vector_norm(unmixed_z, dim=-1, out=consensus_errors)
            if self.chunks.whole:  # Mixing keeps the mean, but a hook need not.
                average(mixed[0])
            vector_norm(mean_z.sub_(start), dim=-1, out=from_start)
            if compares:
                compare()
            self.squares[rounds].addcmul_(norms, norms)

        return measure


def distances(layers: dict[str, slice], squares: NDArray[np.float64]) -> Series:
    """The stability metrics, from each layer's squared distance along the last axis."""
    primal = np.array([layer.startswith("x.") for layer in layers])
    values = {
        "stability/argument": np.sqrt(squares.sum(-1)),
        "stability/primal": np.sqrt(squares[..., primal].sum(-1)),
        "stability/dual": np.sqrt(squares[..., ~primal].sum(-1)),
        "stability/squared": squares.sum(-1),
    }
    by_layer = np.moveaxis(np.sqrt(squares), -1, 0)
    return values | {f"stability/layer/{name}": d for name, d in zip(layers, by_layer, strict=True)}
