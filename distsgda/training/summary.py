"""How a run describes itself: the lines before it starts, and `summary.json`."""

import platform
from dataclasses import asdict
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

if TYPE_CHECKING:
    from distsgda.training.run import Run

LR_SOURCES = {"given": "", "data": " (chosen for this data)", "folder": " (as in the folder)"}
SHADOWS = {
    "group": "each with a twin in a shadow group",
    "inline": "each beside its twin",
    "off": "without a shadow run",
}


def plan_lines(run: "Run") -> dict[str, str]:
    experiment, choice = run.experiment, run.choice
    config, layout = experiment.config, experiment.layout
    switches = [config.algorithm["name"], config.correction, config.compression.name]
    rate = f"lr {config.lr:g}{LR_SOURCES[experiment.lr_source]}"
    rate += " and decaying" * (config.schedule.name == "decay")
    processes = _count(layout.processes, "process", "es")
    transport = "shared memory" if run.replicas.pool else run.backend
    device = config.device + (f" over {transport}" if layout.processes > 1 else "")
    lanes = run.rounds.crew.processes
    cores = f"{lanes} lanes" if lanes > 1 else _count(run.progress.threads, "thread")
    lines = {
        "problem": f"{config.problem['name']}, {experiment.game.trained.size:,} parameters",
        "data": experiment.data.description,
        "workers": f"{layout.workers:,} × {_sizes(run)} samples, {SHADOWS[layout.shadow]}",
        "mixing": experiment.network.description,
        "steps": f"{' + '.join(name for name in switches if name != 'none')}, {rate}, "
        f"batch {config.batch_size}",
        "rounds": f"{config.rounds:,} × {_count(config.local_steps, 'local step')}, "
        + _count(config.replicates.count, "replicate"),
        "runs on": f"{processes} × {cores}, {device}, {config.dtype}, {choice.name} engine",
        "bounds": run.guarantees.description(),
    }
    if choice.reason:
        lines["slower"] = f"the step runs in the {choice.name} engine, because {choice.reason}"
    if lanes > 1:
        lines["lanes"] = (
            f"forked processes, each with {_count(run.turns.at_once, 'replicate')} at a time"
        )
    elif run.replicas.uses_disk:
        lines["memory"] = f"replicates take turns, {run.replicas.at_once} at a time"
    if run.recovery.damaged:
        lines["damaged"] = f"skipped {', '.join(run.recovery.damaged)}: the checksums do not match"
    if run.first_round:
        lines["resuming"] = f"from the checkpoint at round {run.first_round:,}"
    return lines | {"folder": str(run.folder.path)}


def summary_of(run: "Run", status: str) -> dict[str, Any]:
    experiment, progress = run.experiment, run.progress
    config, layout = experiment.config, experiment.layout
    loop_seconds = sum(progress.seconds.values())
    replicas = config.replicates.count * layout.workers * (1 + layout.paired)
    return {
        "status": status,
        "round": progress.round,
        "metrics": {name: mean for name, (mean, _, _) in progress.estimates.items()},
        "intervals": {
            name: ends for name, (_, *ends) in progress.estimates.items() if not np.isnan(ends[0])
        },
        "intervals_since": progress.intervals_since,
        "on_test_rows": sorted(run.assessor.on_test_rows & progress.estimates.keys()),
        "mostly_rounding": progress.mostly_rounding,
        "bounds": run.guarantees.summary(progress.estimates),
        "lambda": experiment.network.spectral,
        "steps_per_second": replicas * config.local_steps * progress.round / (loop_seconds or 1),
        "startup_seconds": run.startup_seconds,
        "loop_seconds": loop_seconds,
        "time_shares": {name: seconds / loop_seconds for name, seconds in progress.seconds.items()},
        "layout": {
            **{key: value for key, value in asdict(layout).items() if key != "rank"},
            "hosts": len(set(run.world.hosts)),
            "replicates": config.replicates.count,
            "replicates_at_once": run.replicas.at_once,
            "lanes": run.rounds.crew.processes,
            "backend": run.backend if layout.processes > 1 else None,
            "shared_memory": run.replicas.pool is not None,
            "device": config.device,
            "engine": run.choice.name,
            "threads": progress.threads,
        },
        "eval_every": run.pacing.eval_every,
        "parameters": experiment.game.trained.size,
        "model_bytes": run.rounds.exchange.model_bytes,
        "shards": run.census.shards,
        "preprocessing": experiment.data.preprocessing,
        "identity": run.identity,
        "versions": {
            "distsgda": version("distsgda"),
            "python": platform.python_version(),
            "torch": torch.__version__,
            "numpy": np.__version__,
        },
    }


def _sizes(run: "Run") -> str:
    low, high = min(run.census.shards["sizes"]), max(run.census.shards["sizes"])
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def _count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number:,} {noun}{'' if number == 1 else plural}"
