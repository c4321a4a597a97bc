"""The network layer against Netty and plain Twisted, and how it scales without the GIL."""
