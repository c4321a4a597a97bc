"""Transports: how bytes reach a peer, whatever the protocol."""
