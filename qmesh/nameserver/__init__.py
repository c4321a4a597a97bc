"""RocketMQ's name server, which tells clients where topics are, and the registrar that tells name servers."""

from qmesh.nameserver.registrar import Registrar
from qmesh.nameserver.registration import RegistrationError, check_advertised
from qmesh.nameserver.routes import TopicSource
from qmesh.nameserver.server import NameServer

__all__ = ["NameServer", "Registrar", "RegistrationError", "TopicSource", "check_advertised"]
