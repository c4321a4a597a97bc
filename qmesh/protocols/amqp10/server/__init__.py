"""Maps AMQP 1.0 onto the core."""
