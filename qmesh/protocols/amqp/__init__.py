"""What every version of AMQP shares. Only `connection`, `flow`, `held`, `own_messages` and `sasl` know the core."""
