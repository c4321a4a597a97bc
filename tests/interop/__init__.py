"""Tests against real outside clients and servers. A missing tool fails; it never skips."""
