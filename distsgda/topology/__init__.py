"""Communication topologies: the mixing matrix W of each round, and its spectral constant λ."""

from distsgda.topology.builder import build, count_workers
from distsgda.topology.networks import Network

__all__ = ["Network", "build", "count_workers"]
