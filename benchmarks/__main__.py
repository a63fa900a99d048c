"""Run each workload and its yardstick in turn, and print the ratios as a Markdown table.

make bench ARGS="study gan-* --repeats 5"
"""

import argparse
import os
import statistics
import tempfile
from fnmatch import fnmatch
from pathlib import Path

from benchmarks import loading, workloads
from benchmarks.timing import measure
from benchmarks.workloads import Workload
from distsgda.config.schema import DataConfig
from distsgda.data.downloads import data_folder
from distsgda.data.named import read_named

HEADER = [
    *("Workload", "distsgda", "Against", "Unit", "Ratio (range)", "Target"),
    *("Whole process, cold / warm", "Peak memory, ours / theirs"),
]


def compare(workload: Workload, repeats: int) -> list[str]:
    """The first run starts from an empty compiler cache, which the others then find warm."""
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(repeats):
            ours.append(measure(workload.ours, Path(cache)))
            theirs += [measure(workload.theirs, Path(cache))] if workload.theirs else []
    own = [workload.figure(run) for run in ours]
    other = [(workload.their_figure or workload.figure)(run) for run in theirs]
    ratios = [a / b for a, b in zip(own, other, strict=True)] if other else own
    ratio = statistics.median(ratios)
    spread = f"{number(min(ratios))} to {number(max(ratios))} in {repeats}"
    warm = f"{statistics.median(run.seconds for run in ours[1:]):.1f} s" if ours[1:] else "–"
    return [
        workload.name,
        number(statistics.median(own)),
        number(statistics.median(other)) if other else "",
        workload.unit,
        f"**{number(ratio)}** ({spread if repeats > 1 else 'one run'})",
        verdict(workload, ratio),
        f"{ours[0].seconds:.1f} s / {warm}",
        " / ".join(f"{runs[-1].peak_mb:,.0f} MB" for runs in (ours, theirs) if runs),
    ]


def verdict(workload: Workload, ratio: float) -> str:
    if workload.at_least:
        return f"≥ {workload.at_least:g}" + ("" if ratio >= workload.at_least else ", missed")
    if workload.at_most:
        return f"≤ {workload.at_most:g}" + ("" if ratio <= workload.at_most else ", missed")
    return ""


def number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="workloads, with wildcards")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    for name in ("w5a", "mnist"):  # The yardsticks need the files, so download them first.
        read_named(DataConfig(name))
    root = data_folder(None).resolve()
    os.environ["DISTSGDA_DATA"] = str(root)
    with tempfile.TemporaryDirectory() as scratch:
        groups = workloads.targets(root), workloads.costs(Path(scratch)), workloads.rules()
        print("| " + " | ".join(HEADER) + " |\n" + "|---" * len(HEADER) + "|")
        for group in (*groups, workloads.studies(), workloads.peers(root)):
            for workload in group:
                if not any(fnmatch(workload.name, pattern) for pattern in args.names):
                    continue
                for rows in (10**5, 10**6) if workload.name == "million-rows" else ():
                    loading.write(f"{scratch}/{rows}.csv", rows)
                print("| " + " | ".join(compare(workload, args.repeats)) + " |", flush=True)


if __name__ == "__main__":
    main()
