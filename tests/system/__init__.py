"""Tests that start real processes and need nothing but Python."""
