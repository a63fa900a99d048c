"""Shard sizes and replaced rows, gathered from all ranks."""

from collections.abc import Iterator

import numpy as np

from distsgda.data import Shards
from distsgda.distributed.layout import MAIN, Layout
from distsgda.distributed.world import WorldGroup


class Replacements:
    """Which row S′ replaces in each shard, and how large the shards are. All ranks build it."""

    def __init__(self, shards: Shards, layout: Layout, seeds: int, world: WorldGroup) -> None:
        self.world, self.seeds = world, seeds
        self.on_main, self.paired = MAIN in layout.sides, layout.paired
        self.perturbed, self.differs = shards.perturbed, shards.differs
        self.shards = {"sizes": self._by_worker(shards.sizes[:, 0])}
        """For the first data construction, by worker."""
        if shards.positives is not None:
            self.shards["positives"] = self._by_worker(shards.positives[:, 0])
        test_rows = self._by_worker(np.array([shards.test.table.count if shards.test else 0]))
        self.row_count = sum(self.shards["sizes"]) + sum(test_rows)
        """Of S and the test set."""
        pairs = shards.origin[np.stack([shards.replaced, shards.replacement], -1)]
        self._pairs = self._by_worker(np.where(self.perturbed[..., None], pairs, -1))

    def table(self) -> Iterator[tuple[int, int, int, int]]:
        """The rows of `neighbours.csv`."""
        for replicate in range(len(self._pairs[0]) * self.seeds * self.paired):
            for worker, pairs in enumerate(self._pairs):
                row, replacement = pairs[replicate // self.seeds]
                if row >= 0:
                    yield replicate, worker, row, replacement

    def counts(self, draws: np.ndarray) -> dict[str, int]:
        """Totals over all ranks, from how often each [replicate, worker] drew its replaced row."""
        replaced, differ = (np.repeat(a.T, self.seeds, 0) for a in (self.perturbed, self.differs))
        counts = {
            "replaced": replaced,
            "differ": differ,
            "drawn": replaced & (draws > 0),
            "differ_and_drawn": differ & (draws > 0),
            "draws": replaced * draws,
        }
        totals = np.sum(self._by_worker(np.array([[c.sum() for c in counts.values()]])), 0)
        return dict(zip(counts, totals.tolist(), strict=True)) if self.paired else {}

    def _by_worker(self, values: np.ndarray) -> list:
        """The entries of all the processes of the S side, end to end."""
        parts = self.world.gather(values.tolist() if self.on_main else [])
        return [entry for part in parts for entry in part]
