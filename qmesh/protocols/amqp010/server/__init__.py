"""The broker's side of AMQP 0-10.

channel's loop:  SegmentDecoder, HeartbeatHandler
core's loop:     Connection -> Session -> Definitions, Publisher, Deliveries -> Consumer
"""
