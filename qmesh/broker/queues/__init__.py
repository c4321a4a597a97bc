"""Queues: streams whose consumers compete for messages and settle each on its own."""
