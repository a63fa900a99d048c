"""The loss and the metrics of whole batches, many batches at a time where vmap allows it."""

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distsgda import randomness
from distsgda._torch import pytree
from distsgda.data.rows import Batch, Indices, Rows
from distsgda.data.shards import Shards
from distsgda.errors import InputError, raise_if_out_of_memory
from distsgda.metrics.call_sizes import STACKED_MODELS, TRIAL_ROWS, CallSizes, split
from distsgda.metrics.intervals import Floats
from distsgda.problems.functional import FunctionalProblem
from distsgda.products import QuickLayers
from distsgda.seeding import global_state, seed_globals

Piece = tuple[np.uint64, Indices]
"""Some rows of a table, after the key of their noise."""
ModelBatch = tuple[int, Piece]
"""A batch, after the index of the model that it is for."""

COPIED_WEIGHTS = 2**23
"""Batches of different models share a call if a copy of a model for each takes at most so many."""
COPIED_ROWS = {"cpu": 2**13, "cuda": 2**15}
"""The most rows that are copied out of a table for one call."""


class BatchValues:
    """Calls the problem's loss and metrics on batches."""

    def __init__(
        self, functional: FunctionalProblem, shards: Shards, count: int, stacked: bool
    ) -> None:
        """For `count` models. `stacked`: many of them fit in one call, as they do in training."""
        self.functional, self.stacked = functional, stacked
        trial = None
        if stacked:
            some = np.resize(shards.rows[0, 0, :2], TRIAL_ROWS)
            arguments = self.joined(shards.table, [(np.uint64(0), some)])
            trial = partial(self._call_all, functional.start_model(), *arguments)
        self.sizes = CallSizes.of(functional, shards.table, count, trial)
        self._need_a_loop: set[tuple[str, ...]] = set()
        """The lists of names for which vmap has failed."""

    def values(
        self, model: Tensor, batch: Batch, noise: list[Tensor], names: Sequence[str] | None
    ) -> dict[str, Tensor]:
        """The objective and the problem's metrics on a batch: all of them, or those named."""
        functional, problem = self.functional, self.functional.problem
        arguments: tuple[Any, ...] = (*functional.unpack(model), batch, *noise)
        found = {}
        if problem.metrics and names != ["objective"]:
            found = dict(functional.call(problem.metrics, *arguments))
        for name in found:
            check_name("metric", name)
        if names is None or "objective" in names:
            found = {"objective": functional.call(problem.loss, *arguments), **found}
        return {name: torch.as_tensor(found[name]).detach() for name in names or found}

    def joined(self, table: Rows, pieces: Sequence[Piece]) -> tuple[Batch, list[Tensor]]:
        """The pieces as one batch, and a list that holds its noise if the problem has any."""
        index = torch.from_numpy(np.concatenate([rows for _, rows in pieces]))
        if not table.is_streamed:  # A plain copy would wait for all that a GPU has queued.
            index = index.to(self.functional.device, non_blocking=True)
        if self.functional.problem.noise is None:
            return table.take(index), []
        keys = [randomness.fold(np.array([key]), np.arange(len(rows))) for key, rows in pieces]
        return table.take(index), self.functional.noise(np.concatenate(keys))

    def means(
        self,
        model: Tensor,
        table: Rows,
        pieces: Sequence[Piece],
        names: list[str],
        attempt: int = 0,
    ) -> Tensor:
        """[names], on the pieces as one batch. Each `attempt` seeds the generators differently."""
        arguments = self.joined(table, pieces)
        seed_globals(int(pieces[0][0]) ^ attempt)
        with nullcontext() if self.stacked else QuickLayers():
            return self._means(model, *arguments, names)

    def means_of_each(
        self,
        models: Tensor,
        table: Rows,
        batches: Sequence[ModelBatch],
        names: list[str],
        tries_vmap: bool,
    ) -> Floats:
        """[batches, names]. A GPU is waited for once, at the end."""
        if not batches:
            return np.empty((0, len(names)))
        # Sparse and streamed rows have limits of their own on the size of a batch.
        can_join = not (table.slots or table.is_streamed)
        if tries_vmap and can_join and tuple(names) not in self._need_a_loop:
            if (found := self._by_vmap(models, table, batches, names)) is not None:
                return found
            self._need_a_loop.add(tuple(names))
        each = [self.means(models[index], table, [piece], names) for index, piece in batches]
        return torch.stack(each).cpu().numpy()

    def _call_all(self, model: Tensor, batch: Batch, noise: list[Tensor]) -> None:
        functional, scores = self.functional, self.functional.problem.scores
        seed_globals(0)
        with functional.evaluating():
            self.values(model, batch, noise, None)
            if scores:
                functional.call(lambda x, _: scores(x, batch), *functional.unpack(model))

    def _by_vmap(
        self, models: Tensor, table: Rows, batches: Sequence[ModelBatch], names: list[str]
    ) -> Floats | None:
        """None if the functions cannot run under vmap, or draw noise that each batch must seed."""
        calls, generators = self._calls(batches), global_state()
        try:
            with warnings.catch_warnings(action="ignore"):  # vmap has some about its speed.
                parts = [
                    self._one_call(models, table, [batches[place] for place in call], names)
                    for call in calls
                ]
        except Exception as error:  # If it is the function's own, the loop raises it again.
            raise_if_out_of_memory(error)
            return None
        if global_state() != generators:
            return None
        return torch.cat(parts).cpu().numpy()[np.concatenate(calls).argsort()]

    def _calls(self, batches: Sequence[ModelBatch]) -> list[list[int]]:
        """The places of the batches that share each call, which all have one length."""
        sizes, most_models = self.sizes, COPIED_WEIGHTS // self.functional.trained.width
        mixes_models = sizes.models > 1 and most_models >= STACKED_MODELS
        rows = min(sizes.rows * sizes.models, COPIED_ROWS[self.functional.device.type])
        alike = defaultdict(list)
        for place, (index, (_, own)) in enumerate(batches):
            alike[len(own), None if mixes_models else index].append(place)
        calls = []
        for (length, _), places in alike.items():
            count = min(rows // length, most_models) if mixes_models else rows // length
            calls += split(places, max(1, count))
        return calls

    def _one_call(
        self, models: Tensor, table: Rows, batches: list[ModelBatch], names: list[str]
    ) -> Tensor:
        indices, pieces = zip(*batches, strict=True)
        stacked = pytree.tree_map(
            lambda member: member.unflatten(0, (len(pieces), -1)), self.joined(table, pieces)
        )
        is_shared = len(set(indices)) == 1
        chosen = models[indices[0]] if is_shared else torch.stack([models[i] for i in indices])
        of_each = torch.vmap(partial(self._means, names=names), (None if is_shared else 0, 0, 0))
        with self.sizes.products():
            return of_each(chosen, *stacked)

    def _means(self, model: Tensor, batch: Batch, noise: list[Tensor], names: list[str]) -> Tensor:
        values = self.values(model, batch, noise, names).values()
        return torch.stack([value.to(model.device, torch.float64).mean() for value in values])


def check_name(kind: str, name: str) -> None:
    """Refuse a name of a metric or a picture that cannot be logged."""
    if not re.fullmatch(r"\w[\w.-]*", name) or name in ("objective", "auc"):
        raise InputError(
            f"A {kind} cannot be named {name!r}: use letters, digits and _. "
            "The names objective and auc are taken."
        )
