"""`start_from`: every replica starts from its own final model in another run."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distsgda.config.schema import FROM_PYTHON
from distsgda.distributed.world import WorldGroup
from distsgda.engine.draws import Draws
from distsgda.engine.stack import MESSAGE, Stack
from distsgda.engine.step import LocalStep, assign
from distsgda.errors import InputError
from distsgda.randomness import Stream, keys
from distsgda.runs.checkpoints import Region
from distsgda.runs.folder import RunFolder
from distsgda.runs.models import StoredModels, packing_of
from distsgda.runs.result import Result, load
from distsgda.training.replicas import Replicas
from distsgda.training.setup import Setup

CHOOSE_NEIGHBOURS = (
    *("seed", "perturb", "samples_per_worker", "data.partition", "data.alpha", "data.split_seed"),
    *("data.test_fraction", "data.validation_fraction"),
)
"""The settings that decide which rows S′ replaces."""


class SourceRun:
    """The run that `start_from` names. Rank 0 reads it, and sends each rank its models."""

    def __init__(self, setup: Setup, world: WorldGroup) -> None:
        """Check that it fits this run, and make it the problem's start. Every rank calls it."""
        config, functional = setup.config, setup.step.functional
        self.setup, self.step, self.world, found = setup, setup.step, world, None
        self.description = f"from the models in {config.start_from}"
        count, width = config.replicates.count, functional.trained.width
        self.origins = torch.zeros(count, 1, width, dtype=functional.dtype)
        """Each replicate's worker average on S, which `distance_from_start` is measured from."""
        if world.rank == 0:
            result = _finished(Path(str(config.start_from)).expanduser())
            _require_same_replicas(result, setup)
            self._models = _models_for(result, setup.step)
            # With S′ = S the twins may not differ. A run without a shadow has one model to give.
            self._has_twins = setup.layout.paired and config.perturb != "none"
            self._last_side = int(self._has_twins and self._models.identity["paired"])
            if self._last_side and not self._has_same_data():
                self.description += ", whose twins already differ by that run's replaced rows"
            elif self._has_twins and not self._last_side:
                self.description += ", with both twins from the same one"
            for name, tensor in functional.frozen.items():
                tensor.copy_(self._models.like[name])
            stage = result.summary.get("stage", 1) + 1
            found = self._read_through(stage), stage
        self.digest, self.stage = world.gather(found)[0]
        """The digest is of the models, wherever they lie and in whatever layout they were written.

        The stage counts the runs that have led here, with this one.
        """
        starts = functional.start, functional.start_buffers
        world.broadcast([self.origins, *starts, *functional.frozen.values()])

    def require_same_neighbours(self, replaced: Iterable[tuple[int, ...]]) -> None:
        """Refuse another S′ of the same data. `replaced` is this run's `neighbours.csv`.

        Both twins would have trained on the rows that S′ now lacks, so their distance would not
        be the effect of those rows.
        """
        if self.world.rank > 0 or not (self._has_twins and self._has_same_data()):
            return
        folder, theirs, ours = self._models.folder, self._models.identity, self.setup.identity
        stored = RunFolder(folder).table("neighbours.csv").decode().splitlines()[1:]
        if stored == [",".join(map(str, row)) for row in replaced]:
            return
        differing = [key for key in CHOOSE_NEIGHBOURS if theirs.get(key, ours[key]) != ours[key]]
        remedy = " ".join(f"{key}={theirs[key]}" for key in differing) or "that run's S′"
        cause = "had another S′" if theirs["paired"] else "had no shadow run"
        raise InputError(
            f"The run in {folder} {cause}, so both twins would start from models that have seen "
            "the rows that S′ replaces, and the stability figures would be false: use "
            f"{f'{remedy}, or ' * theirs['paired']}shadow=off."
        )

    def _has_same_data(self) -> bool:
        theirs, ours = self._models.identity, self.setup.identity
        if self.setup.source.fresh_samples:  # Another seed draws other rows.
            return all(theirs[key] == ours[key] for key in ("data", "seed"))
        # A named set's digest also changes with the way that it is split or scaled.
        key = "data" if ours["data.name"] in ("file", FROM_PYTHON) else "data.name"
        return bool(theirs[key] == ours[key])

    def load_into(self, replicas: Replicas) -> None:
        """Put each replica at its model, with the rule's and the hooks' state begun anew there."""
        world, layout = self.world, replicas.groups.layout
        for replicates in replicas.load_each():
            for rank in range(1, world.size) if world.rank == 0 else ():
                theirs = layout.at(rank)
                for side in theirs.sides:
                    rows = self._rows(side, replicates, theirs.held)
                    world.everyone.exchange(world.traffic, sends=[(rows, rank)])
            for side, stack in zip(layout.sides, replicas.stacks, strict=True):
                if world.rank == 0:
                    rows = self._rows(side, replicates, layout.held)
                else:
                    rows = torch.empty(stack.models.shape, dtype=stack.models.dtype)
                    world.everyone.exchange(world.traffic, receives=[(rows, 0)])
                stack.models.copy_(rows)
            for stack in replicas.stacks:
                self._begin_state(stack, replicas)

    def _rows(self, side: int, replicates: range, workers: range) -> Tensor:
        """The source's models, in this run's dtype and order of tensors."""
        spans = (replicates.start, replicates.stop), (workers.start, workers.stop)
        stored = self._models.views(self._models.rows(Region(min(side, self._last_side), *spans)))
        functional = self.step.functional
        trained, buffers = functional.trained, functional.buffers
        shape = len(replicates), len(workers), trained.width + buffers.width
        rows = torch.zeros(shape, dtype=functional.dtype)
        for name, view in (trained.views(rows) | buffers.views(rows[..., trained.width :])).items():
            view.copy_(stored.get(name, self._models.like[name]))  # It may have been frozen there.
        return rows

    def _begin_state(self, stack: Stack, replicas: Replicas) -> None:
        step, leaves = self.step, stack.leaves()
        for replica in range(len(leaves[0])):
            own = [leaf[replica] for leaf in leaves]
            assign(own, step.update(lambda z, _: (z, step.rule.init(z)), own))
        for name, declared in (entry for hook in step.hooks for entry in hook.state.items()):
            if declared.start == "model":
                # Hooks may count on all workers starting alike, as top-k's public copies do.
                model = stack.message if declared.shape == MESSAGE else stack.rows[declared.shape]  # type: ignore[index]
                total = replicas.groups.total(model.sum(1, keepdim=True))
                stack.rows[name].copy_(total / replicas.groups.layout.workers)

    def _read_through(self, stage: int) -> str:
        """Fill `origins` and the problem's start, and return the digest of all the models."""
        digest, workers = hashlib.sha256(str(stage).encode()), range(self._models.workers)
        functional = self.step.functional
        for side in range(self._last_side + 1):
            for replicate, origin in enumerate(self.origins):
                rows = self._rows(side, range(replicate, replicate + 1), workers)
                digest.update(rows.numpy().data)
                if side == 0:
                    origin.copy_(rows[..., : origin.shape[-1]].mean(1))
        functional.start.copy_(self.origins[0, 0])
        first = self._rows(0, range(1), range(1))[0, 0]
        functional.start_buffers.copy_(first[functional.trained.width :])
        for tensor in functional.frozen.values():
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]


@dataclass(frozen=True, kw_only=True)
class ContinuedSetup(Setup):
    """The setup of a run with `start_from`, which must not draw the earlier run's batches again."""

    stage: int

    def draws(self, replicates: range) -> Draws:
        """The draws under a seed that follows from the run's and from the stage."""
        seed = int(keys(self.config.seed, Stream.START, self.stage)[0]) >> 1
        config = replace(self.config, seed=seed)
        return Draws(config, self.step, self.shards, self.layout, replicates)


def with_source(setup: Setup, world: WorldGroup) -> tuple[Setup, SourceRun | None]:
    """The run that `start_from` names, if any, and the setup with its digest for the path."""
    if setup.config.start_from is None:
        return setup, None
    source, step = SourceRun(setup, world), setup.step
    # The problem's own initial weights play no part, so they need not be the same at a resume.
    identity = {key: value for key, value in setup.identity.items() if key != "start"}
    step = LocalStep(step.functional, step.rule, step.hooks, step.rates)
    setup = replace(setup, step=step, identity=identity | {"start_from": source.digest})
    return ContinuedSetup(**vars(setup), stage=source.stage), source


def require_current(source: Any) -> None:
    """Refuse a `Result` whose models are not those of its folder, which is what a run reads."""
    if not isinstance(source, Result):
        return
    if source.is_average:
        raise InputError(
            "start_from takes a run's last iterates: give the result, not its average."
        )
    now = RunFolder(source.folder).summary()  # Other hosts may not see it.
    if now and any(now[key] != source.summary[key] for key in ("round", "identity")):
        raise InputError(
            f"{source.folder} has changed since the Result in start_from was made: "
            "give the folder, to start from what it holds now."
        )


def _finished(folder: Path) -> Result:
    if RunFolder(folder).summary() is None:
        raise InputError(f"start_from={folder} is not a run folder: it has no summary.json.")
    result = load(folder)
    if (status := result.summary["status"]) != "finished":
        raise InputError(
            f"start_from needs a finished run, and the status of {folder} is {status}: "
            "finish that run first, or name another."
        )
    return result


def _require_same_replicas(result: Result, setup: Setup) -> None:
    config, identity = setup.config, result.summary["identity"]
    own = {"workers": config.workers}
    own |= {f"replicates.{key}": count for key, count in vars(config.replicates).items()}
    if differing := [key for key in own if identity[key] != own[key]]:
        theirs, ours = (" ".join(f"{k}={each[k]}" for k in differing) for each in (identity, own))
        raise InputError(
            f"Every replica goes on from its own model in {result.folder}, which has {theirs}, "
            f"and this run has {ours}: use {theirs}."
        )


def _models_for(result: Result, step: LocalStep) -> StoredModels:
    """The reader of the source's models, which must have the tensors of this run's problem."""
    functional = step.functional
    own = {k: [*v.shape] for k, v in functional.named(functional.start_model()).items()}
    stored = {k: [*v.shape] for k, v in result.tensors.items() if not k.startswith("average.")}
    for name in (name for name in own | stored if own.get(name) != stored.get(name)):
        there, here = (
            f"has the shape {s[name]}" if name in s else "is missing" for s in (stored, own)
        )
        raise InputError(
            f"The models in {result.folder} do not fit this problem: {name} {there} there, and "
            f"{here} here. Use the same players, or drop start_from."
        )
    models = result.stored_models(packing_of(functional))
    for name in (name for name in functional.frozen if name in models.trained.spans):
        raise InputError(
            f"{name} is frozen here, so all replicas share it, but each has trained its own in "
            f"{result.folder}: leave it trainable, or build the problem from that run's x and y."
        )
    return models
