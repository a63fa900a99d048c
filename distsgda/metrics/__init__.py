"""Stability, consensus, objectives and risks."""
