"""Twisted finds every plugin that a module in this folder names. The folders have no `__init__.py`."""

from qmesh_lines import checker, listener, round_robin, routes

__all__ = ["checker", "listener", "round_robin", "routes"]
