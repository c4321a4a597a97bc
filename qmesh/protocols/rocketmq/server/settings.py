"""The remoting listener's own settings. Those of topics and groups are in `BrokerSettings`."""

import attrs


@attrs.frozen(kw_only=True)
class RocketMQSettings:
    broker_name: str = "broker-a"
    advertised: str | None = None
    """The `HOST:PORT` that clients are told. If the host is an IP address, message ids carry it."""
