"""A run's models as a user gets them, and the reader of every replica's final one."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from distsgda.errors import InputError
from distsgda.problems.functional import FunctionalProblem, Packing
from distsgda.problems.players import copies
from distsgda.problems.problem import Player, Problem
from distsgda.runs.checkpoints import Checkpoint, Checkpoints, Region


@dataclass(frozen=True, eq=False)
class Model:
    """One model's two players, on the CPU: copies of the problem's modules, or dicts of tensors.

    Example:
        >>> result = distsgda.train("quadratic", rounds=10, progress=False)
        >>> result.model(shadow=True, worker=3).x["w"].shape
        torch.Size([4])
    """

    x: Any
    y: Any


def players_of(problem: Problem) -> dict[str, Player]:
    """The players by name, as forms for stored tensors. Modules are copied."""
    players = {"x": problem.x, "y": problem.y}
    modules = {name: player for name, player in players.items() if isinstance(player, nn.Module)}
    return players | dict(zip(modules, copies([*modules.values()]), strict=True))


def player_of(name: str, tensors: Mapping[str, Tensor], module: object) -> Player | None:
    """The player `name` of a model's tensors, in a copy of `module` if that is one.

    It is None if the module has other tensors.
    """
    tensors = within(f"{name}.", tensors)
    if not isinstance(module, nn.Module):
        return {key: tensor.to("cpu", copy=True) for key, tensor in tensors.items()}
    (module,) = copies([module])
    assert isinstance(module, nn.Module)
    own = dict(module.named_parameters()) | dict(module.named_buffers())
    if {k: v.shape for k, v in own.items()} != {k: v.shape for k, v in tensors.items()}:
        return None
    for key, tensor in own.items():
        tensor.data = tensors[key].to("cpu", copy=True)
    return module


def require_replica(
    layout: Mapping[str, Any], replicate: object, shadow: object, worker: object
) -> None:
    """Refuse a model that a run does not have. `layout` is that of `summary.json`."""
    for name, index in (("replicate", replicate), ("worker", 0 if worker is None else worker)):
        count = layout[f"{name}s"]
        if isinstance(index, bool) or not (isinstance(index, Integral) and 0 <= int(index) < count):
            raise InputError(f"This run has no {name}={index!r}: use 0 to {count - 1}.")
    if shadow not in (True, False):
        raise InputError(f"shadow={shadow!r} is not allowed: use True or False.")
    if shadow and layout["shadow"] == "off":
        raise InputError("This run has no shadow run, since it was made with shadow=off.")


def packing_of(functional: FunctionalProblem) -> dict[str, Any]:
    """The `packing` of `summary.json`: the tensors in a checkpoint's rows, in their order."""
    named = functional.named(functional.start_model())
    packed = {
        id(named[name]): name for name in (*functional.trained.spans, *functional.buffers.spans)
    }
    firsts = {name: packed.get(id(tensor), name) for name, tensor in named.items()}
    return {
        "trained": [*functional.trained.spans],
        "buffers": [*functional.buffers.spans],
        "aliases": {name: first for name, first in firsts.items() if first != name},
    }


class StoredModels:
    """Reads any replica's model from the checkpoint of the round at which a run finished.

    The checkpoint has what differs between replicas, and `model.safetensors` the frozen tensors.
    """

    def __init__(
        self,
        folder: Path,
        summary: Mapping[str, Any],
        round: int,
        tensors: Mapping[str, Tensor],
        packing: Mapping[str, Any],
    ) -> None:
        """`tensors` are those of `model.safetensors`, and `packing` is as `packing_of` gives it."""
        self.folder, self.identity, self.round = folder, summary["identity"], round
        self.workers: int = summary["layout"]["workers"]
        self.like = {k: v for k, v in tensors.items() if not k.startswith("average.")}
        if not {*packing["trained"], *packing["buffers"]} <= self.like.keys():
            raise InputError(f"The problem has other tensors than the one in {folder}.")
        self.trained = Packing({name: self.like[name] for name in packing["trained"]})
        self.buffers = Packing({name: self.like[name] for name in packing["buffers"]})
        self.aliases: Mapping[str, str] = packing["aliases"]
        self.dtype = self.like[packing["trained"][0]].dtype

    def rows(self, region: Region) -> Tensor:
        """The models of a region, as [replicates, workers, columns]."""
        return self._read(region, "mixed", self.trained.width + self.buffers.width, self.dtype)

    def views(self, rows: Tensor) -> dict[str, Tensor]:
        """The tensors within such rows, by name, with the leading axes kept."""
        views = self.trained.views(rows) | self.buffers.views(rows[..., self.trained.width :])
        return views | {name: views[first] for name, first in self.aliases.items()}

    def model(
        self, replicate: int, side: int, worker: int | None, running_average: bool
    ) -> dict[str, Tensor]:
        """All the tensors of one worker's model, or of the worker average."""
        workers = (0, self.workers) if worker is None else (worker, worker + 1)
        region = Region(side, (replicate, replicate + 1), workers)
        row, width = self.rows(region)[0].mean(0), self.trained.width
        if running_average:
            sums = (self._read(region, k, width, torch.float64) for k in ("total", "recent_sum"))
            row[:width] = torch.add(*sums)[0].mean(0) / (self.round * self.identity["local_steps"])
        return self.like | {
            # Rows hold counters as floats, which mixing can blur.
            name: view if self.like[name].is_floating_point() else view.round().to(self.like[name])
            for name, view in self.views(row).items()
        }

    def _read(self, region: Region, name: str, columns: int, dtype: torch.dtype) -> Tensor:
        counts = (stop - first for first, stop in (region.replicates, region.workers))
        rows = torch.empty(*counts, columns, dtype=dtype)
        if not self._checkpoint.is_unchanged():
            del self._checkpoint
        self._checkpoint.read_into(region, {name: rows})
        return rows

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        checkpoint = Checkpoints(self.folder).at(self.round)
        if checkpoint is None or not self._is_own(checkpoint.manifest["identity"]):
            raise InputError(
                f"Every replica's model is in the checkpoint of round {self.round}, which this "
                f"process does not find whole in {self.folder}: train with checkpoints=true, keep "
                "that folder, and load it again if the run has gone on since."
            )
        return checkpoint

    def _is_own(self, identity: Mapping[str, Any]) -> bool:
        """A later release may have added settings, and hashed the code otherwise."""
        shared = (identity.keys() & self.identity.keys()) - {"code"}
        return all(identity[key] == self.identity[key] for key in shared)


def within(prefix: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    """The entries whose keys have this prefix, without it."""
    return {k.removeprefix(prefix): v for k, v in entries.items() if k.startswith(prefix)}
