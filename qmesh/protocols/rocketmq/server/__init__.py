"""The broker front: maps RocketMQ requests onto the core."""
