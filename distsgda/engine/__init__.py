"""Engines, which take the local steps of a process's replicas.

`step.py` defines one step of one replica, and `loop.py` runs it as it stands. The other engines
trace it into a graph of tensor operations and rewrite that. `selection.py` chooses among them.
"""
