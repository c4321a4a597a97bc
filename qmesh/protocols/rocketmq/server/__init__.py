"""The broker's remoting listener: its handlers turn RocketMQ's requests into calls of `Session.topics`."""
