"""AMQP 0-9-1, with 0-8 and 0-9 as its dialects."""
