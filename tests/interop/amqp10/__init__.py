"""Outside clients of AMQP 1.0, and messages that cross protocols."""
