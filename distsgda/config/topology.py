"""The `topology` settings."""

from dataclasses import dataclass

from distsgda.config.fields import one_of, up_to

MOST_WORKERS = 2**20


@dataclass
class TopologyConfig:
    name: str = one_of(
        "complete",
        "exponential",
        "ring",
        "meshgrid",
        "star",
        "torus",
        "hypercube",
        "random_regular",
        "one_peer",
        "matching",
        "file",
    )
    path: str | None = None
    """For `file`: a mixing matrix or an edge list."""
    degree: int | None = up_to(MOST_WORKERS, default=None)
    """For `random_regular`: links a worker. Unset, it is 4, or all the others if they are fewer."""
