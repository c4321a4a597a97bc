"""The broker's side of AMQP 0-9-1, 0-9 and 0-8.

channel's loop:  LoginLimits, VersionNegotiator, then CommandDecoder, HeartbeatHandler
core's loop:     Connection -> AmqpChannel -> Definitions, Publisher, Deliveries, Transaction
"""
