"""What every version of AMQP shares. Only `connection`, `flow`, `own_messages` and `sasl` know the core."""
