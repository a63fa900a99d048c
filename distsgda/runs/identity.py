"""A run's identity: its data, its code, and the settings that define the experiment."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from distsgda.config import Config
from distsgda.config.composition import CONFIG_MODULE, GROUPS, flatten
from distsgda.config.schema import FROM_PYTHON
from distsgda.errors import InputError

LOCAL = {
    *("out", "threads", "device", "memory_gb", "data.max_gb", "callbacks"),
    # Files count by their content, wherever they lie.
    *("data.root", "data.path", "data.test_path", "topology.path"),
}
"""The settings that may differ between the ranks of one run."""
INCIDENTAL = LOCAL | {
    *("rounds", "shadow", "allreduce", "shared_memory", "engine"),
    *("timeout", "checkpoints", "checkpoint_every", "checkpoint_seconds"),
}
"""The settings that may differ between the attempts at one run."""
_USUAL = {"data.decimal": "point", "data.encoding": "utf-8-sig", "data.header": True}
"""What these count as where they are found from the file. The data's digest covers the outcome."""
DIGESTS = {
    "data": "its data differs",
    "graph": "its graph differs",
    "code": "it was made by other code",
    "start": "it started from other weights; seed your model's initialisation to resume it",
    "start_from": "its start_from had other models, or none",
}


def settings_of(config: Config) -> dict[str, Any]:
    """A run's settings by their dotted names."""
    settings = dict(flatten(asdict(config)))
    return settings | {key: usual for key, usual in _USUAL.items() if settings[key] is None}


def folder_name(config: Config, identity: Mapping[str, Any]) -> str:
    """The default name of a run's folder. It omits defaults, so a new setting keeps the name."""
    defaults = _defaults(identity)
    chosen = {key: value for key, value in identity.items() if value != defaults.get(key)}
    digest = hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()
    words = [config.problem["name"], config.topology.name, f"m{config.workers}", digest[:8]]
    return "-".join(words)


def differences(stored: Mapping[str, Any], identity: Mapping[str, Any]) -> list[str]:
    """How the run of a summary or a manifest, `stored`, differs from the one with this identity.

    A setting that is newer than the stored run counts as having had its default.
    """
    if stored["identity"] == identity:
        return []
    old = {key: value for key, value in _defaults(identity).items() if key in identity}
    old |= stored["identity"]
    if "probe" not in stored and "code" in old and "code" in identity:
        old["code"] = identity["code"]  # Release 0.1 hashed its own layout too. A replay decides.
    changed = [key for key in {**identity, **old} if old.get(key) != identity.get(key)]
    # Another problem or rule brings its own options, which would only lengthen the list.
    options = tuple(f"{group}." for group in GROUPS if f"{group}.name" in changed)
    changed = [key for key in changed if key.endswith(".name") or not key.startswith(options)]
    if changed == ["data"] and "probe" not in stored and old["data.name"] == FROM_PYTHON:
        return ["its data differs, or it used supplied shards whole, as now only perturb=none does"]
    return [_change(key, old.get(key), identity.get(key)) for key in changed]


def require_same(path: Path, stored: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
    """Refuse the folder at `path` if it holds another run."""
    if changes := "; ".join(differences(stored, identity)):
        raise InputError(f"{path} holds a different run ({changes}): choose another out=.")


def _defaults(identity: Mapping[str, Any]) -> dict[str, Any]:
    """The schema's defaults, and those of the options of the chosen problem, rule and so on."""
    defaults = settings_of(Config())
    for group in GROUPS:
        file = files(CONFIG_MODULE) / group / f"{identity[f'{group}.name']}.yaml"
        if file.is_file():
            content: Any = OmegaConf.to_container(OmegaConf.create(file.read_text("utf-8")))
            options = dict(flatten(content.get(group, content), f"{group}."))
            defaults |= {key: value for key, value in options.items() if key != f"{group}.name"}
    return defaults


def _change(key: str, old: Any, new: Any) -> str:
    if key == "paired":
        return "it has a shadow run, and now shadow=off" if old else "it was made with shadow=off"
    return DIGESTS.get(key, f"{key.removesuffix('.name')} was {old}, and is now {new}")
