"""The AMQP 1.0 wire format, with no I/O. Section numbers are those of the OASIS standard."""
