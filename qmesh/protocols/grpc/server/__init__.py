"""Serves the calls of `MessagingService` through a `Session`."""
