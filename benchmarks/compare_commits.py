"""Check that a refactor changed no result: train the same runs at two commits, and compare them.

    python benchmarks/compare_commits.py main HEAD

`.` in place of a commit stands for the working tree. The runs cover the problems, rules, engines
and layouts, with engine, threads and `eval_every` pinned. It exits with 1 unless each run's
`metrics.csv` and model are byte for byte the same, or within 1e-9 where the run is in float64.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.numpy import load_file

ROOT = Path(__file__).resolve().parents[1]
TOLERANCE = 1e-9
PINNED = {"engine": "vectorised", "threads": 1, "eval_every": 4, "progress": False}
PINNED |= {"workers": 4, "rounds": 8, "local_steps": 3, "samples_per_worker": 12}

EXACT, RING = {"dtype": "float64"}, {"topology": "ring"}
FOUR = {"replicates": {"datasets": 2, "seeds": 2}}
SMALL_GAN = {"problem": {"name": "gan", "latent": 4, "widths": [16]}, "batch_size": 4}
LARGE_GAN = {"problem": {"name": "gan", "widths": [256, 512]}, "batch_size": 16}
LARGE_GAN |= {"engine": "inplace", "rounds": 4}
TRACKING, SNAPSHOTS = {"correction": "tracking"}, {"algorithm": {"name": "sgda_plus", "period": 2}}

RUNS = {
    1: {
        "auc": {},
        "auc-bounds": {"problem": {"name": "auc", "radius": 1.0}, **RING, **FOUR},
        "auc-compiled": {"engine": "compiled", **FOUR},
        "auc-lanes": {"threads": 2, "rounds": 100, "replicates": {"seeds": 64}, "workers": 16},
        "auc-offloaded": {"memory_gb": 3e-5, **FOUR},
        "auc-extreme": {"perturb": "extreme", "topology": "star"},
        "auc-sparse": {"data.sparse": True, "batch_size": 4, "topology": "exponential"},
        "auc-no-shadow": {"shadow": "off", "schedule": "decay", "engine": "loop"},
        "logistic": {"problem": "robust_logistic", "topology": "matching", **FOUR},
        "quadratic": {"problem": "quadratic", "batch_size": "full", "rounds": 80, **FOUR},
        "estimates": {"problem": "pl_quadratic", "risks": "estimate", "solver": {"steps": 5}},
        "gan": SMALL_GAN,
        "gan-in-place": {**LARGE_GAN, **RING, "threads": 2},
        "wgan-gp": {"problem": {"name": "wgan_gp", "widths": [16]}, "engine": "inplace"},
        "own-dropout": {"problem": "dropout", "engine": "loop", **RING},
        "own-batch-norm": {"problem": "batch_norm", "algorithm": "adam", "average": True},
        "alternating": {"algorithm": "alternating", "participation": 0.5},
        "extragradient": {"algorithm": "extragradient", "topology": "one_peer"},
        "optimistic": {"algorithm": "optimistic", "engine": "inplace"},
        "momentum-tracking": {"algorithm": "momentum", **TRACKING, **RING, **EXACT},
        "tracking": {**TRACKING, **EXACT, **FOUR},
        "snapshots": {**SNAPSHOTS, **RING},
        "bfloat16": {"compression": "bfloat16", **RING},
        "top-k": {"compression": "topk", **RING, **EXACT},
    },
    2: {
        "group": {"shadow": "group", **FOUR},
        "inline-ring": {"shadow": "inline", **RING},
        "inline-top-k": {"shadow": "inline", "compression": "topk", **SNAPSHOTS, **EXACT},
        "gan-messages": {**LARGE_GAN, "shadow": "inline", "shared_memory": False},
    },
    4: {
        "group-ring": {"shadow": "group", **RING, "problem": "robust_logistic"},
        "group-tracking": {"shadow": "group", **TRACKING, **EXACT},
        "native": {"shadow": "inline", "allreduce": "native", "workers": 6},
        "gan-shared-memory": {**LARGE_GAN, **RING, "shadow": "group"},
    },
}
"""By the number of processes."""


def own_problem(layer):
    from torch import nn

    import distsgda

    def build():
        middle = {"dropout": nn.Dropout(0.3), "batch_norm": nn.BatchNorm1d(8)}[layer]
        network = nn.Sequential(nn.Linear(64, 8), middle, nn.Tanh(), nn.Linear(8, 1))
        return distsgda.Problem(network, {}, lambda x, y, b: (x(b[0])[:, 0] - b[1]).square().mean())

    return build


def train_all(processes):
    """Runs in the commit's code, so it uses documented names alone."""
    import distsgda

    assert Path(distsgda.__file__).is_relative_to(Path.cwd()), distsgda.__file__
    for name, settings in RUNS[processes].items():
        if name.startswith("own-"):
            settings = settings | {"problem": own_problem(settings["problem"])}
        distsgda.train(**PINNED | settings, out=f"runs/{name}")


def record(commit, folder):
    """Train every run with the code of a commit, unless `folder` has them already."""
    if not (folder / "distsgda").exists():
        folder.mkdir(parents=True)
        if commit == ".":
            for part in ("distsgda", "conf"):
                shutil.copytree(ROOT / part, folder / part)
        else:
            archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
            subprocess.run(["tar", "-x", "distsgda", "conf"], input=archive, cwd=folder, check=True)
        (folder / "conf").rename(folder / "distsgda" / "conf")
    for processes, runs in RUNS.items():
        if not all((folder / "runs" / name / "model.safetensors").exists() for name in runs):
            torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node"]
            launcher = [*torchrun, str(processes)] if processes > 1 else []
            line = [sys.executable, *launcher, __file__, "--train", str(processes)]
            subprocess.run(
                line, cwd=folder, env=os.environ | {"PYTHONPATH": str(folder)}, check=True
            )


def difference(old, new):
    """None if two runs have the same bytes, and otherwise their largest relative difference."""
    files = ("metrics.csv", "model.safetensors")
    if all((old / file).read_bytes() == (new / file).read_bytes() for file in files):
        return None
    first, second = (
        dict(pd.read_csv(run / files[0], engine="pyarrow")) | load_file(run / files[1])
        for run in (old, new)
    )
    if first.keys() != second.keys():
        return np.inf
    largest = 0.0
    for a, b in (np.array([first[name], second[name]], float) for name in first):
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        errors = np.abs(a[differs] - b[differs]) / (1 + np.abs(a[differs]))
        largest = max(largest, np.nan_to_num(errors, nan=np.inf).max(initial=0))
    return largest


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("commits", nargs="*", metavar="COMMIT")
    parser.add_argument("--keep", type=Path, help="a folder that keeps each commit's runs")
    parser.add_argument("--train", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        return train_all(options.train)
    if len(options.commits) != 2:
        parser.error("give two commits")
    with tempfile.TemporaryDirectory() as scratch:
        folders = []
        for commit in options.commits:
            name = ["git", "rev-parse", "HEAD" if commit == "." else commit]
            digest = subprocess.check_output(name, cwd=ROOT, text=True).strip()
            kept = Path(options.keep or scratch).resolve() / digest
            folders.append(Path(scratch, "working-tree") if commit == "." else kept)
            record(commit, folders[-1])
        failed = False
        for name, settings in (run for runs in RUNS.values() for run in runs.items()):
            found = difference(*(folder / "runs" / name for folder in folders))
            passes = not found or (settings.get("dtype") == "float64" and found <= TOLERANCE)
            failed |= not passes
            text = "the same bytes" if found is None else f"differs by {found:.2g}"
            print(f"{name:<20}{text}{'' if passes else '  FAILS'}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
