"""RabbitMQ's streams: queues that keep their messages, and whose consumers each read from an offset of their own."""
