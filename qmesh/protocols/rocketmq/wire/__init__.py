"""RocketMQ's formats, as functions between bytes and values. Nothing here does I/O or knows the broker."""
