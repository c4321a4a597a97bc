"""AMQP 1.0. See docs/amqp10.md."""
