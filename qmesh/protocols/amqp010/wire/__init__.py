"""Between bytes and values, in both directions. No I/O, and nothing of the broker."""
