"""Exchanges, their bindings, and the way from one to its queues."""
