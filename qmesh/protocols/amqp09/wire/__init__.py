"""The AMQP 0-9-1 wire format in both directions, with no I/O."""
