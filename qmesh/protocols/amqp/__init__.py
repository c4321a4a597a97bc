"""What every version of AMQP shares. Only `versions` and `heartbeats` are also for clients."""
