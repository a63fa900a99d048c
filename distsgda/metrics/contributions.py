"""What held-out rows and the training file contribute to each figure, for its interval.

Rows fall into groups by a key that no layout changes, and only sums over groups are exchanged.
Every process of the S side makes the same calls, and the results are complete on rank 0.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from distsgda import randomness
from distsgda.data.shards import Indices, Shards
from distsgda.metrics.intervals import GROUPS, Contributions, Floats
from distsgda.metrics.objectives import ROWS_AT_ONCE, Figures, ObjectiveMeter
from distsgda.metrics.risks import RISK_OF, Measurements
from distsgda.metrics.row_values import RowValues
from distsgda.problems.exact import Points

Measure = Callable[[list[Tensor]], Measurements]
"""Gives the figures of the models on S and, if there is a shadow, on S′."""

_RISKS = {"strong_pd": "lower", "excess_primal": "minimum"}
"""Each risk is `Responses.upper` less this."""


class ContributionMeter:
    """Finds the `Contributions` of the figures that involve test or validation rows."""

    def __init__(
        self, meter: ObjectiveMeter, shards: Shards, names: list[str], fresh: bool, stacked: bool
    ) -> None:
        """`fresh`: the problem draws each construction's rows anew, so that they share no file."""
        self.names = names
        self.risk_prefixes = [p for p in ("", "estimate/") if f"{p}gap/strong_pd" in names]
        self.meter, self.functional, self.groups = meter, meter.functional, meter.groups
        self.replicates, self.stacked = meter.config.replicates, stacked
        self.rows = RowValues(meter.on_batches)
        self.shares_file = not fresh or self.replicates.datasets == 1
        self.held_out = sorted({"validation" if "/validation" in n else "test" for n in names})
        places = {part: self._places(meter.samples[part].table.count) for part in self.held_out}
        places |= {"train": shards.origin} if self.shares_file else {}
        # Without the run's seed in these keys, all the settings of a study have the same groups.
        self.keys = {part: _keys(rows) for part, rows in places.items()}
        self.row_groups: dict[str, Indices] = {}
        for part, keys in self.keys.items():
            clusters = meter.samples[part].clusters
            grouped_by = keys if clusters is None else _keys(clusters)
            self.row_groups[part] = randomness.integers(grouped_by, GROUPS)
        self.share, self.twin_scale = self._twin_scale(shards)

    def at(
        self, sides: list[Tensor], found: Measurements, measure: Measure
    ) -> dict[str, Contributions]:
        """Each figure's contributions, where `found` is `measure(sides)`."""
        models, twins = sides[0], self._twin_changes(sides, measure)
        with self.functional.evaluating():
            by_rows = {part: self._of_part(models, part, found) for part in self.row_groups}
        nothing = np.zeros((len(models), GROUPS))
        contributions = {}
        for part, kind in [(held, each) for held in self.held_out for each in by_rows[held]]:
            test, train = by_rows[part][kind], by_rows.get("train", {}).get(kind, nothing)
            prefix, _, risk = kind.rpartition("risk/")
            tested = f"{kind}/population" if risk in _RISKS and risk != kind else f"{kind}/{part}"
            gap = {f"{prefix}gap/{risk}": -1 if kind == "auc" else 1} if part == "test" else {}
            for name, sign in ({tested: 1} | gap).items():
                if name not in self.names or name not in found.each:
                    continue
                # The file acts on a test figure through the model alone. Where no twin shows by
                # how much, its direct effect on the training figure stands in, and errs wide.
                direct = -train if name != tested else nothing if twins else train
                twin = twins.get(name, nothing[:, 0])
                contributions[name] = Contributions(sign * test, sign * direct, twin, self.share)
        return contributions

    def _places(self, count: int) -> Indices:
        """The places of this process's `count` rows among those of all processes."""
        group = self.groups.side
        counts = self._total(np.eye(group.size)[group.place] * count)
        return int(counts[: group.place].sum()) + np.arange(count)

    def _twin_changes(self, sides: list[Tensor], measure: Measure) -> Figures:
        """Each figure's change along the way to the twin, extended to that of a whole new file.

        Scaling up the change at the twin itself would magnify the jumps of AUC or of an accuracy.
        """
        if self.twin_scale is None:
            return {}
        functional, (models, twins) = self.functional, sides
        step = (twins - models) * torch.from_numpy(self.twin_scale).to(models)[:, None]
        width = functional.trained.width
        step[:, width:] = 0  # Buffers, such as variances, have ranges of their own.
        ends = models + step, models - step
        for model in (*ends[0], *ends[1]):
            model[:width] = functional.project_row(model)
        ahead, behind = (measure([end]).each for end in ends)
        with np.errstate(invalid="ignore"):
            return {name: (ahead[name] - behind[name]) / 2 for name in ahead}

    def _twin_scale(self, shards: Shards) -> tuple[float, Floats | None]:
        """S's share of the file, and the factor from a twin's change to a new file's, if any."""
        sizes, config = shards.sizes, self.meter.config
        terms = [sizes, 1 / sizes, shards.perturbed / sizes**2.0]
        rows, every, replaced = self._total(np.sum(terms, 1))
        total = shards.training_rows
        share = float(rows[0]) / total if self.shares_file and total else 1.0
        random_twins = self.groups.layout.paired and config.perturb in ("per_worker", "single")
        if not (random_twins and share < 1 and replaced.all() and self.replicates.datasets > 1):
            return min(share, 1.0), None
        return share, np.sqrt(share * every / (2 * replaced)).repeat(self.replicates.seeds)

    def _of_part(self, models: Tensor, part: str, found: Measurements) -> dict[str, Floats]:
        """[replicates, GROUPS] for the objective, each metric, AUC and each risk."""
        meter, seeds = self.meter, self.replicates.seeds
        sample, row_groups = meter.samples[part], self.row_groups[part]
        whole = found.not_means.get(part, [])
        parts = self._of_means(models, part, [m for m in meter.means if m not in whole])
        if whole:
            parts |= meter.whole_set.contributions(models, part, whole, row_groups)
        if meter.ranking:
            parts["auc"] = meter.ranking.contributions(models, sample, seeds, row_groups)
        for prefix in self.risk_prefixes if part in RISK_OF else ():
            replies = found.replies.get(prefix + RISK_OF[part])
            if not self._total(np.array([float(replies is not None)]))[0]:
                continue
            # A best response moves with the rows too, but at first order that changes nothing.
            points = replies() if replies and self.groups.side.place == 0 else {}
            losses = {
                name: self._of_means(self._shared(points.get(name), models), part, ["objective"])
                for name in ("upper", *_RISKS.values())
            }
            for kind, less in _RISKS.items():
                upper, lower = losses["upper"]["objective"], losses[less]["objective"]
                parts[f"{prefix}risk/{kind}"] = upper - lower
        return parts

    def _shared(self, points: Points | Tensor | None, like: Tensor) -> Tensor:
        """Rank 0's points as models, on every process."""
        models = like.clone() if points is not None else torch.zeros_like(like)
        if isinstance(points, Points):
            by_dataset = models.unflatten(0, (self.replicates.datasets, -1))
            for name, view in self.functional.trained.views(by_dataset).items():
                view.copy_(torch.tensor(getattr(points, name[0])[name[2:]]))
        elif points is not None:
            models.copy_(points)
        return self.groups.total(models)

    def _of_means(self, models: Tensor, part: str, names: list[str]) -> dict[str, Floats]:
        """Each group's weighted sum of its rows' deviations from the mean."""
        sample, row_groups = self.meter.samples[part], self.row_groups[part]
        by_rows = self.stacked and self._splits_into_rows(models[0], part, names)
        sums = np.zeros((len(models), len(names) + 1, GROUPS))
        own_groups = [row_groups[rows] for rows in sample.rows]
        datasets = np.arange(len(models)) // self.replicates.seeds % len(sample.rows)
        masses = [np.bincount(*own, GROUPS) for own in zip(own_groups, sample.weights, strict=True)]
        sums[:, -1] = np.array(masses)[datasets]
        if by_rows:
            for replicate, by_name in enumerate(self._row_values(models, part, names)):
                own, weights = own_groups[datasets[replicate]], sample.weights[datasets[replicate]]
                sums[replicate, :-1] = [np.bincount(own, weights * v, GROUPS) for v in by_name]
        else:
            for replicate in range(len(models)):
                sums[replicate, :-1] = self._by_batches(models, replicate, part, names)
        sums = self._total(sums)
        with np.errstate(invalid="ignore"):
            centred = sums[:, :-1] - sums[:, :-1].sum(-1, keepdims=True) * sums[:, -1:]
        return dict(zip(names, centred.swapaxes(0, 1), strict=True))

    def _row_values(self, models: Tensor, part: str, names: list[str]) -> Iterator[Floats]:
        """Each replicate's [names, own rows], with each row as a batch of its own."""
        sample, seeds = self.meter.samples[part], self.replicates.seeds
        for replicates, rows in self.rows.sizes.stacks(sample, len(models), seeds):
            chosen = models[replicates.start : replicates.stop]
            batches = self.rows.blocks(sample.table, self.keys[part], replicates, rows)
            found = [self.rows.each(chosen, batch, noise, names) for batch, noise in batches]
            table = torch.cat([chosen.new_empty(len(chosen), len(names), 0), *found], -1)
            for replicate, values in zip(replicates, table.cpu().numpy(), strict=True):
                own = sample.rows[replicate // seeds % len(sample.rows)]
                yield values.take(own, -1) if rows is None else values

    def _splits_into_rows(self, model: Tensor, part: str, names: list[str]) -> bool:
        """Whether vmap can give each row's values, and their means are those of a batch."""
        table, fails = self.meter.samples[part].table, False
        if count := min(table.count, 16):
            batch, noise = self.rows.take(table, self.keys[part], np.arange(count), range(1))
            try:
                each = self.rows.each(model[None], batch, noise, names)[0]
            except (RuntimeError, ValueError, TypeError, IndexError):
                # Sixteen rows cannot exhaust memory unless the batches that take over do too.
                fails = True
            else:
                fails = not self.rows.are_means(each, model, batch, noise, names)
        return not self._total(np.array([float(fails)]))[0]

    def _by_batches(self, models: Tensor, replicate: int, part: str, names: list[str]) -> Floats:
        """[names, GROUPS] weighted sums, from batches within one worker and one group."""
        meter, row_groups = self.meter, self.row_groups[part]
        sample, batches, of_batches = meter.samples[part], [], []
        keys = randomness.fold(self.keys[part], replicate)
        at_once = sample.table.at_once(ROWS_AT_ONCE)
        for rows, weights in sample.by_worker(replicate // self.replicates.seeds):
            own_groups = row_groups[rows]
            for group in np.unique(own_groups):
                members = np.flatnonzero(own_groups == group)
                for piece in np.array_split(members, -(-len(members) // at_once)):
                    # A loss may squeeze away a batch of one, and a repeated row has the same mean.
                    own = rows[piece].repeat(2 if len(piece) == 1 else 1)
                    batches.append((replicate, (keys[own[0]], own)))
                    of_batches.append((group, weights[piece].sum()))
        # These batches are so small that even a large model gains from vmap.
        found = meter.on_batches.means_of_each(
            models, sample.table, batches, names, tries_vmap=True
        )
        sums = np.zeros((len(names), GROUPS))
        for (group, weight), means in zip(of_batches, found, strict=True):
            sums[:, group] += weight * means
        return sums

    def _total(self, values: Floats) -> Floats:
        return self.groups.total(torch.from_numpy(values)).numpy()


def _keys(places: Indices) -> randomness.Keys:
    return randomness.keys(0, randomness.Stream.EVALUATION, places)
