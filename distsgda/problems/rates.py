"""The learning rate that a run takes when `lr` is unset."""

from distsgda.config import Config
from distsgda.data.facts import DataFacts

UNIT_ROW_RATES = {"auc": 0.1, "robust_logistic": 1.0}


def default_lr(config: Config, facts: DataFacts) -> float:
    return UNIT_ROW_RATES.get(config.problem["name"], 0.01)
