"""What every version of AMQP shares. Only `versions`, `heartbeats` and `timestamps` are also for clients."""
