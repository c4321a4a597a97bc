"""Handlers that most protocols need."""
