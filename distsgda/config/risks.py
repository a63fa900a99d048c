"""The settings of the inner solver, which `risks=estimate` turns on."""

from dataclasses import dataclass

from distsgda.config.fields import up_to


@dataclass
class SolverConfig:
    steps: int = up_to(10**9, default=200)
