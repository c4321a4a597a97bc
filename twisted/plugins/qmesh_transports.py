"""qmesh's transports, and `vm:NAME` for Twisted's endpoint strings."""

from qmesh.net.transports import registry
from qmesh.net.transports.vm_endpoint import VmEndpointParser

tcp = registry.TCP
tls = registry.TLS
unix = registry.UNIX
udp = registry.UDP
vm = registry.VM
vm_endpoints = VmEndpointParser()
