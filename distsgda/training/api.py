"""`distsgda.train`."""

from collections.abc import Callable
from typing import Any

import torch

from distsgda.config.isolation import restoring_import_path
from distsgda.problems.problem import Problem
from distsgda.runs.result import Result
from distsgda.training.execution import execute
from distsgda.training.job import Job


def train(
    problem: Problem | Callable[..., Problem] | str | dict[str, Any] = "auc",
    *,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Train a problem beside its shadow run, in this process or on all ranks under torchrun.

    Args:
        problem: A `Problem`, a built-in one's name, or a function that builds one. The function
            gets `data` (facts about the data) and `workers` if it has such parameters.
        progress: Whether to print the plan, a progress bar and the closing table.
        **settings: The keys of the command line. A section is a name or a dict, as in
            `schedule={"name": "decay", "alpha": 0.6}`. Besides names, `algorithm` takes an
            `Algorithm`, and `data` and `test_data` take tensors, arrays or a `Dataset`. `shards`
            gives each worker's data ready-made, and `neighbours` their counterparts in S′.

    Raises:
        InputError: Before training, for a setting or an object that cannot be used.
        DivergedError: If a model turns non-finite.
        Interrupted: On Ctrl-C or SIGTERM, once the run is saved.
    """
    with torch.inference_mode(False), restoring_import_path():
        return execute(Job.from_keywords({"problem": problem, **settings}), progress)
