"""AMQP 0-10, the version of Apache Qpid."""
