"""Stock AMQP 0-9-1 clients and frameworks at work on qmesh."""
