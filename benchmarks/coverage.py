"""How often the 95% intervals hold the truth on fresh data, and how wide they are.

    python -m benchmarks.coverage [TRIALS] [CASE ...]

Each trial draws a new training file and new test rows, and trains two settings on them. The truth
is the mean over all trials, and the ideal width is 2 × 1.96 of their standard deviations.
"""

import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import distsgda
from distsgda.data import DataFacts
from distsgda.studies.comparison import Level, effect_between
from distsgda.studies.record import Record

FEATURES, WORKERS = 5, 4
METRICS = (
    *("gap/objective", "gap/auc", "objective/test", "auc/test"),
    *("gap/strong_pd", "risk/excess_primal/population"),
)


class Case(NamedTuple):
    """The sizes of a simulated experiment, and the change whose effect is measured."""

    file: int
    test: int
    share: float
    positive: float = 0.5
    seeds: int = 2
    change: dict[str, Any] = {"lr": 0.2}  # noqa: RUF012


CASES = {
    "small-half": Case(400, 100, 0.5, change={"samples_per_worker": 25}),
    "small-all": Case(400, 100, 1, seeds=1),
    "large-half": Case(400, 4000, 0.5, seeds=1),
    "large-all": Case(400, 4000, 1),
    "rare": Case(1000, 400, 0.5, positive=0.04),
}


def _rows(rng: np.random.Generator, count: int, positive: float) -> tuple[np.ndarray, np.ndarray]:
    labels = (rng.random(count) < positive).astype(float)
    return (rng.normal(size=(count, FEATURES)) + 0.6 * labels[:, None]) / FEATURES**0.5, labels


def simulate(case: Case, trials: int, effects: bool = True) -> dict[str, np.ndarray]:
    """For each metric and each effect on one, the [trials, (estimate, low, high)] found."""
    found = defaultdict(list)
    # With the true positive rate in it, the loss is the same function in every trial.
    problem = distsgda.auc(
        data=DataFacts(FEATURES, positive_rate=case.positive, positive_label=1.0)
    )
    for trial in range(trials):
        rng = np.random.default_rng(trial)
        settings = {
            "data": _rows(rng, case.file, case.positive),
            "test_data": _rows(rng, case.test, case.positive),
            "samples_per_worker": int(case.file * case.share) // WORKERS - 1,
            "replicates": {"datasets": 8, "seeds": case.seeds},
            "workers": WORKERS,
            "rounds": 4,
            "lr": 0.08,
            "batch_size": 4,
            "seed": trial,
            "eval_every": 4,
            "average": False,
            "checkpoints": False,
            "progress": False,
        }
        with tempfile.TemporaryDirectory() as scratch:
            levels = []
            for index, change in enumerate([{}, case.change][: 1 + effects]):
                run = distsgda.train(problem, out=Path(scratch, str(index)), **settings | change)
                levels.append(Level("", [Record(run.folder)], "finished", []))
            for metric in METRICS:
                found[metric].append(levels[0].records[0].estimate(metric))
                if effects:
                    found[f"effect on {metric}"].append(effect_between(*levels, metric, 1)[:3])
    return {name: np.array(rows) for name, rows in found.items()}


def coverage_and_width(found: np.ndarray) -> tuple[float, float]:
    """The share of intervals that hold the truth, and their mean width over the ideal one."""
    estimates, low, high = found.T
    truth = estimates.mean()
    ideal = 2 * 1.96 * estimates.std(ddof=1)
    return float(np.mean((low <= truth) & (truth <= high))), float(np.mean(high - low) / ideal)


if __name__ == "__main__":
    count, *names = sys.argv[1:] or ["200"]
    for name in names or CASES:
        for metric, found in sorted(simulate(CASES[name], int(count)).items()):
            covered, width = coverage_and_width(found)
            print(f"{name:<12}{metric:<42}{covered:>5.0%}{width:>6.2f}", flush=True)
