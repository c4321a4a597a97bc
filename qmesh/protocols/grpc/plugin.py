"""Declares the gRPC listener, whose server is imported only when it is on."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

from qmesh.plugin import Listener, OptionError

if TYPE_CHECKING:
    from qmesh.plugin import BrokerOptions


def _check(options: BrokerOptions) -> None:
    if options.grpc and not all(map(find_spec, ("ngh2", "google", "google.protobuf"))):
        raise OptionError("grpc: this listener needs qmesh's grpc extra: pip install 'ngh2<0.4' protobuf")


GRPC = Listener(
    "grpc",
    "qmesh.protocols.grpc.server.listener:make_service",
    "Where RocketMQ 5's gRPC clients connect, with or without TLS.",
    check=_check,
)
