"""The learning rate of every step."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from distsgda.config import Config
from distsgda.config.schema import FROM_PYTHON
from distsgda.errors import InputError

Rates = Callable[[NDArray[np.int64]], NDArray[np.float64]]
"""A run's learning rates at some steps, as `rates` gives them."""
Schedule = Callable[[int, int], float]
"""`schedule(round, step)`: the factor on the rates. Rounds count from 1, and their steps from 0."""


def rates(
    config: Config, steps: NDArray[np.int64], function: Schedule | None = None
) -> NDArray[np.float64]:
    """The rates of x and y, as [len(steps), 2]. Steps count from 0, over all rounds."""
    schedule = config.schedule
    earlier_rounds, k = np.divmod(steps, config.local_steps)
    divisor = (k + 1.0) ** schedule.alpha * (earlier_rounds + 1.0) ** schedule.beta
    warmup = float(schedule.warmup * config.local_steps)
    factor = np.minimum((steps + 1) / warmup, 1) if warmup else np.ones(len(steps))
    if function:
        places = zip((earlier_rounds + 1).tolist(), k.tolist(), strict=True)
        factor *= [_factor(function, round, step, config.rounds) for round, step in places]
    elif horizon := config.horizon:
        done = np.clip((steps - warmup) / max(horizon * config.local_steps - warmup, 1.0), 0, 1)
        left = (1 + np.cos(np.pi * done)) / 2 if schedule.name == "cosine" else 1 - done
        factor *= schedule.final + (1 - schedule.final) * left
    elif schedule.step_size and schedule.gamma:
        factor *= schedule.gamma ** (earlier_rounds // schedule.step_size)
    return np.array(config.rates) / divisor[:, None] * factor[:, None]


def check_schedule(config: Config, function: Schedule | None) -> None:
    """Refuse a schedule that does not fit the run's length, or a function that is not one."""
    schedule, horizon = config.schedule, config.horizon
    if schedule.name == FROM_PYTHON and not function:
        raise InputError("This run's schedule came from Python: pass it to distsgda.train again.")
    if horizon and schedule.warmup >= horizon:
        raise InputError(
            f"schedule.warmup={schedule.warmup} leaves nothing of the schedule's {horizon} rounds: "
            "it counts rounds, not steps, so use fewer."
        )
    if horizon and horizon < config.rounds and not schedule.final:
        raise InputError(
            f"The rate is 0 after schedule.horizon={horizon}, and rounds={config.rounds}: "
            "raise the horizon, or keep a rate with schedule.final."
        )
    last = config.rounds, config.local_steps - 1
    for place in ((1, 0), last) if function else ():
        assert function
        if _factor(function, *place, config.rounds) != _factor(function, *place, config.rounds):
            raise InputError(
                f"schedule{place} gave two results: it must depend on the round and the step alone."
            )


def _factor(function: Schedule, round: int, step: int, rounds: int) -> float:
    """The probe also asks for rounds after the run's last, for which a function need not work."""
    try:
        factor = float(function(round, step))
    except Exception as error:
        if round > rounds:
            return 0.0
        raise InputError(
            f"schedule({round}, {step}) failed with {error!r}: it must take the round and the "
            "step, and return the factor on the learning rate."
        ) from error
    if 0 <= factor < math.inf:
        return factor
    if round > rounds:
        return 0.0
    raise InputError(f"schedule({round}, {step}) returned {factor}: use a finite factor from 0.")
