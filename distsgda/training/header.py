"""The lines with which a run says what it is about to train."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from distsgda.algorithms.optimizers import Optimizers
from distsgda.config import Config
from distsgda.config.schema import FROM_PYTHON
from distsgda.training.setup import Setup

LR_SOURCES = {"given": "", "data": " (chosen for this data)", "folder": " (as in the folder)"}
SCHEDULES = {"decay": "decaying", FROM_PYTHON: "your schedule"}
SHADOWS = {
    "group": "each with a twin in a shadow group",
    "inline": "each beside its twin",
    "off": "without a shadow run",
}


def header_lines(
    setup: Setup,
    summary: Mapping[str, Any],
    bounds: str,
    slower: str | None,
    callbacks: Sequence[object],
) -> dict[str, str]:
    """The lines by their labels. `slower` is why the run could not take a quicker engine."""
    config, layout, sizes = setup.config, summary["layout"], summary["shards"]["sizes"]
    samples = " to ".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)}))
    transport = "shared memory" if layout["shared_memory"] else layout["backend"]
    device = config.device + (f" over {transport}" if transport else "")
    lanes, at_once, engine = layout["lanes"], layout["replicates_at_once"], layout["engine"]
    cores = f"{lanes} lanes" if lanes > 1 else _count(layout["threads"], "thread")
    lines = {
        "problem": f"{config.problem['name']}, {summary['parameters']:,} parameters",
        "data": setup.source.description,
        **setup.source.preprocessing.get("notes", {}),
        "workers": f"{layout['workers']:,} × {samples} samples, {SHADOWS[layout['shadow']]}",
        "mixing": setup.network.description,
        "steps": _steps(setup),
        "optimizer": _optimizers(setup),
        "hooks": ", ".join(map(_name, setup.step.rule.hooks())),
        "rounds": f"{config.rounds:,} × {_count(config.local_steps, 'local step')}, "
        + _count(layout["replicates"], "replicate"),
        "runs on": f"{_count(layout['processes'], 'process', 'es')} × {cores}, {device}, "
        f"{config.dtype}, {engine} engine",
        "bounds": bounds,
        "callbacks": ", ".join(map(_name, callbacks)),
        "stops": _stopping(config, summary["eval_every"]),
    }
    if slower:
        lines["slower"] = f"the step runs in the {engine} engine, because {slower}"
    if lanes > 1:
        lines["lanes"] = f"forked processes, each with {_count(at_once, 'replicate')} at a time"
    elif at_once < layout["replicates"]:
        lines["memory"] = f"replicates take turns, {at_once} at a time"
    return {label: text for label, text in lines.items() if text}


def _steps(setup: Setup) -> str:
    config, schedule = setup.config, setup.config.schedule
    rule = config.algorithm["name"]
    switches = [_name(setup.step.rule) if rule == "custom" else rule]
    switches += [name for name in (config.correction, config.compression.name) if name != "none"]
    parts = [" + ".join(switches), f"lr {config.lr:g}{LR_SOURCES[setup.lr_source]}"]
    if (dual_steps := config.algorithm.get("dual_steps", 1)) != 1:
        parts.insert(1, f"{dual_steps} dual steps")
    if schedule.warmup:
        parts.append(f"{_count(schedule.warmup, 'round')} of warm-up")
    if schedule.name != "fixed":
        parts.append(SCHEDULES.get(schedule.name, f"{schedule.name} schedule"))
    parts.append(f"batch {config.batch_size}" + " in epochs" * (config.sampling == "epochs"))
    if config.clip_norm:
        parts.append(f"gradients clipped to {config.clip_norm:g}")
    return ", ".join(parts)


def _optimizers(setup: Setup) -> str:
    """Empty if both players take plain steps."""
    hooks = [hook for hook in setup.step.hooks if isinstance(hook, Optimizers)]
    kinds = {player: own.kind.__name__ for hook in hooks for player, own in hook.players.items()}
    if not kinds:
        return ""
    trained = dict.fromkeys(name[0] for name in setup.step.functional.trained.spans)
    names = {player: kinds.get(player, "SGD") for player in trained}
    if len({*names.values()}) == 1:
        text = next(iter(names.values()))
    else:
        text = ", ".join(f"{name} for {player}" for player, name in names.items())
    return text + ", with its state mixed" * setup.config.mix_state


def _stopping(config: Config, eval_every: int) -> str:
    stopping = config.early_stopping
    if stopping.metric is None:
        return ""
    rounds = "round" if eval_every == 1 else f"{eval_every:,} rounds"
    return (
        f"once {stopping.metric} has not {'risen' if stopping.mode == 'max' else 'fallen'} in "
        f"{_count(stopping.patience, 'evaluation')}, with one every {rounds}"
    )


def _name(value: object) -> str:
    """Of a function, or of an object's class. A callback from the command line is a name."""
    if isinstance(value, partial):
        return _name(value.func)
    return value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)


def _count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number:,} {noun}{'' if number == 1 else plural}"
