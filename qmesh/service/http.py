"""Puts the HTTP listener together."""

from qmesh.broker import Broker
from qmesh.service.listeners import Listeners
from qmesh.service.options import BrokerOptions


def serve_http(core: Broker, options: BrokerOptions, listeners: Listeners, topics: object) -> None:
    listeners.bind("http", options.http, lambda channel: channel.close())
