"""What every version of AMQP shares. Only `connection`, `flow`, `pending`, `own_messages` and `sasl` know the core."""
