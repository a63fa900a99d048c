"""Between the `optimizer.*` settings and the classes of torch.optim that they name."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

from torch import optim

from distsgda.config.schema import FROM_PYTHON, OPTIMIZERS, Config, OptimizerConfig
from distsgda.config.values import is_plain
from distsgda.errors import InputError

Factory = Callable[..., optim.Optimizer]
"""`factory(parameters, lr=lr)`: a class of torch.optim, a `partial` of one, or a function."""
KEYS = {"x": "optimizer", "y": "optimizer_dual"}


def as_settings(key: str, given: object) -> dict[str, Any] | None:
    """The settings that say the same as an object from Python, if there are any."""
    if isinstance(given, optim.Optimizer) or not callable(given):
        raise InputError(
            f"{key} must be a name, a class of torch.optim or a partial of one, as in "
            f"partial(torch.optim.AdamW, weight_decay=0.01), not an instance of "
            f"{type(given).__name__}: every worker builds its own."
        )
    is_partial = isinstance(given, partial) and not given.args
    kind, options = (given.func, given.keywords) if is_partial else (given, {})  # type: ignore[attr-defined]
    if "lr" in options:
        rate = "lr" if key == KEYS["x"] else "lr_dual"
        raise InputError(f"{key} sets its own lr: leave that out, and pass {rate}={options['lr']}.")
    known = {field.name for field in fields(OptimizerConfig)} - {"name"}
    for name, class_name in OPTIMIZERS.items():
        if kind is getattr(optim, class_name) and options.keys() <= known and is_plain(options):
            return {"name": name, **options}
    return None


def factories(config: Config, given: dict[str, Factory]) -> dict[str, Factory]:
    """The optimizers of "x" and "y", unless they take plain steps. `given` came from Python."""
    found: dict[str, Factory] = {}
    for player, key in KEYS.items():
        options = getattr(config, key).options
        if getattr(config, key).name == "same":
            key, options = KEYS["x"], config.optimizer.options | options
        name = getattr(config, key).name
        if name == FROM_PYTHON and key not in given:
            raise InputError(f"This run's {key} came from Python: pass it to distsgda.train again.")
        if "betas" in options:
            options["betas"] = tuple(options["betas"])
        kind = given[key] if name == FROM_PYTHON else getattr(optim, OPTIMIZERS[name])
        if name != FROM_PYTHON:
            _check_options(KEYS[player], name, options)
        if name != "sgd" or any(options.values()):
            found[player] = partial(kind, **options)
    return found


def _check_options(key: str, name: str, options: dict[str, Any]) -> None:
    for option in options:
        owners = [
            each
            for each, class_name in OPTIMIZERS.items()
            if option in inspect.signature(getattr(optim, class_name)).parameters
        ]
        if name not in owners:
            raise InputError(f"{key}.{option} belongs to {key}={' or '.join(owners)}, not {name}.")
