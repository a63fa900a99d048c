"""Communication topologies: the mixing matrix W of each round, and its spectral constant λ."""

from distsgda.topology.networks import Network, build, count_workers

__all__ = ["Network", "build", "count_workers"]
