"""Send a run's figures to an outside tracker: to MLflow if it is installed, and else to a file."""

import json
from pathlib import Path

import distsgda

try:
    from mlflow import log_metrics  # For Weights & Biases, `wandb.init().log` is called alike.
except ImportError:

    def log_metrics(metrics, step):
        with Path("tracked.jsonl").open("a") as file:
            print(json.dumps({"step": step, **metrics}), file=file)


def track(now):
    if now.rank == 0:  # Under torchrun, every rank calls its callbacks with the same figures.
        log_metrics(now.metrics, step=now.round)


result = distsgda.train("auc", workers=4, rounds=50, eval_every=10, callbacks=[track])
