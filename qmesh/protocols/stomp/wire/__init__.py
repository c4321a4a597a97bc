"""STOMP's frames and RabbitMQ's destinations, with no I/O."""
