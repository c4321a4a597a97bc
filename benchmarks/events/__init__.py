"""No-op events through the bus, beside no-op tasks through Celery on RabbitMQ."""
