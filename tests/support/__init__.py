"""Launchers and probes that tests and benchmarks share."""
