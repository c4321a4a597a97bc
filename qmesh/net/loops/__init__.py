"""Event loops and their groups."""
