"""Communication topologies: the mixing matrix W of each round, and its spectral constant λ.

`distributed/communicators.py` applies W.
"""

from distsgda.topology.networks import Network, build, count_workers, read_graph
from distsgda.topology.own_graph import OwnGraph, from_python

__all__ = ["Network", "OwnGraph", "build", "count_workers", "from_python", "read_graph"]
