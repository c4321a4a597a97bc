"""The broker's side of AMQP 0-10.

channel's loop:  SegmentDecoder, Heartbeats
core's loop:     Connection -> Session -> Definitions, Publisher, Deliveries -> Consumer
"""
