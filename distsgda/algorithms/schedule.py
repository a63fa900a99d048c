"""The learning rate of every step."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from distsgda.config import Config

Rates = Callable[[NDArray[np.int64]], NDArray[np.float64]]
"""A run's learning rates at some steps, as `rates` gives them."""


def rates(config: Config, steps: NDArray[np.int64]) -> NDArray[np.float64]:
    """The rates of x and y, as [len(steps), 2]. Steps count from 0, over all rounds."""
    earlier_rounds, k = np.divmod(steps, config.local_steps)
    divisor = (k + 1.0) ** config.schedule.alpha * (earlier_rounds + 1.0) ** config.schedule.beta
    return np.array(config.rates) / divisor[:, None]
