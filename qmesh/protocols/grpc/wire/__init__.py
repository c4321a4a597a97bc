"""The messages, status codes and framing of the protocol, with no I/O."""
