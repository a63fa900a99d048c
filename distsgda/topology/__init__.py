"""Communication topologies: the mixing matrix W of each round, and its spectral constant λ.

`distributed/communicators.py` applies W.
"""

from distsgda.topology.networks import Network, build, count_workers

__all__ = ["Network", "build", "count_workers"]
