"""A client for brokers that speak RocketMQ's remoting protocol. Its public names are in `qmesh.client`."""
