"""The one place where the core, the protocols and the name server are wired together. See docs/configuration.md."""

from qmesh.service.errors import OptionError, StartupError
from qmesh.service.instance import BrokerInstance
from qmesh.service.options import BrokerOptions
from qmesh.service.vm import VmBroker, registry

__all__ = ["BrokerInstance", "BrokerOptions", "OptionError", "StartupError", "VmBroker", "registry"]
