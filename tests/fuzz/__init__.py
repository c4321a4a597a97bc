"""Fuzzing of every parser: `python -m tests.fuzz` at length, and `test_quick` with the other tests."""
