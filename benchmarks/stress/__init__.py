"""Many connections, many queues, floods and churn, against a real server on loopback."""
