"""What the broker tells AMQP clients about itself."""

import platform

from qmesh import __version__

RABBITMQ_VERSION = "4.2.0"
"""The release that qmesh behaves like. RabbitMQ's clients read `version` to choose features, and refuse a low one."""

OWN_PROPERTIES = {
    "product_name": "qmesh",
    "product_version": __version__,
    "platform": f"Python {platform.python_version()}",
}
"""Server properties that no client acts on, so they always name qmesh itself."""
