"""The broker's side of STOMP.

channel's loop:  LoginLimits, WebSocketDetector and then perhaps WebSocketHandler, FrameDecoder, HeartbeatHandler
core's loop:     StompConnection -> Publisher, Subscriptions -> StompConsumer
"""
