"""The limits on sweeps, YAML files and interpolations, checked before they are expanded.

A single setting's limit stands in its field of the schema.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from hydra.errors import HydraException

from distsgda.errors import InputError

MOST_SETTINGS = 2000
"""The most settings in a study."""
MOST_RUNS = 10_000
"""The most runs in a `--multirun`."""
MOST_YAML_BYTES, MOST_VALUES, MOST_DEPTH = 2**20, 100_000, 32
MOST_REPEATS = 10_000
"""The values that the interpolations of one setting may stand for."""


def listed_up_to(most: int, values: Iterable[Any], name: str) -> list[Any]:
    """The values as a list. More than `most` are refused, without listing the rest."""
    first = list(itertools.islice(values, most + 1))
    if len(first) > most:
        raise InputError(f"{name} has too many values: use at most {most:,}.")
    return first


def count_values(override: Override, most: int) -> int:
    """The number of values that a command-line override gives its key, which is at most `most`."""
    sweep, key = override.value(), override.key_or_group
    if isinstance(sweep, RangeSweep):  # Hydra's own iterator lists a range to shuffle it.
        if not sweep.step:
            raise InputError(f"{override.input_line} never ends: use a step other than 0.")
        return len(listed_up_to(most, sweep.range(), key))
    return len(getattr(sweep, "list", [sweep]))


def check_multirun(overrides: Iterable[str]) -> None:
    """Refuse overrides that sweep over more than `MOST_RUNS` combinations."""
    counts = {}
    for text in overrides:
        try:
            [override] = OverridesParser.create().parse_overrides([text])
        except HydraException:
            continue  # A flag, a glob, or a mistake that Hydra will report.
        counts[override.key_or_group] = count_values(override, MOST_RUNS)
    if (runs := math.prod(counts.values())) > MOST_RUNS:
        keys = ", ".join(key for key, count in counts.items() if count > 1)
        raise InputError(f"The sweep over {keys} has {runs:,} runs: use at most {MOST_RUNS:,}.")


def check_interpolations(settings: Any) -> None:
    """Refuse settings whose `${…}` repeat each other too often or through too many levels.

    A reference counts as the largest setting whose key ends alike, so none needs resolving.
    """
    by_key: dict[str, list[Any]] = defaultdict(list)
    sizes: dict[str, int] = {}

    def index(value: Any) -> None:
        if isinstance(value, dict | list):
            for key, entry in value.items() if isinstance(value, dict) else enumerate(value):
                by_key[str(key)].append(entry)
                index(entry)

    def size(value: Any, depth: int) -> int:
        if isinstance(value, dict | list):
            entries = value.values() if isinstance(value, dict) else value
            return 1 + sum(size(entry, depth + 1) for entry in entries)
        total = 1 + len(str(value)) // 100
        for key in re.findall(r"([\w-]+)\]?\s*[},]", str(value)) if "${" in str(value) else ():
            if key not in sizes:
                sizes[key] = 0  # OmegaConf reports a true cycle.
                if depth <= MOST_DEPTH:
                    sizes[key] = max((size(each, depth + 1) for each in by_key[key]), default=0)
            total += sizes[key]
            if depth > MOST_DEPTH or total > MOST_REPEATS:
                raise InputError(
                    f"The interpolations that lead to {key} expand too far: use at most "
                    f"{MOST_DEPTH} levels, and {MOST_REPEATS:,} values in one setting."
                )
        return total

    index(settings)
    if size(settings, 0) > MOST_VALUES:
        raise InputError(f"The settings have too many values: use at most {MOST_VALUES:,}.")


def check_yaml(path: Path) -> None:
    """Refuse a YAML file that cannot be parsed, or is too large or deep with aliases expanded."""
    try:
        with path.open("rb") as file:
            content = file.read(MOST_YAML_BYTES + 1)
        if len(content) > MOST_YAML_BYTES:
            raise InputError(f"{path} is too large for settings: the limit is 1 MiB.")
        _check_events(path, yaml.parse(content.decode(), yaml.SafeLoader))
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be read: {' '.join(str(error).split())}") from error


def _check_events(path: Path, events: Iterable[yaml.Event]) -> None:
    """Measure size and depth from parser events, which need no recursion or alias expansion."""
    values = 0.0
    anchors: dict[str | None, tuple[float, float]] = {}  # The values and levels under each.
    opened: list[tuple[str | None, float]] = []  # Each open collection, and the values before it.
    levels = [0.0]  # The most levels so far under each open collection.
    for event in events:
        below = 0.0
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = math.inf, math.inf  # An alias within it would never end.
            opened.append((event.anchor, values))
            levels.append(0)
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), below = opened.pop(), levels.pop() + 1
            anchors[anchor] = values - before, below
        elif isinstance(event, yaml.ScalarEvent):
            size = 1 + len(event.value) // 100  # Long text counts as several values.
            anchors[event.anchor] = size, 0
            values += size
        elif isinstance(event, yaml.AliasEvent):
            repeated, below = anchors.get(event.anchor, (0, 0))
            values += repeated
        levels[-1] = max(levels[-1], below)
        if values > MOST_VALUES:
            raise InputError(
                f"{path} has too many values, counting those that its aliases repeat: "
                f"use at most {MOST_VALUES:,}."
            )
        if len(opened) + below > MOST_DEPTH:
            raise InputError(f"{path} is nested too deeply: use at most {MOST_DEPTH} levels.")
