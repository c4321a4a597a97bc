"""Starts the broker at `vm://NAME` when a client first asks for it."""

from twisted.plugin import IPlugin
from zope.interface import implementer

from qmesh.net.interfaces import IVmProvider


@implementer(IPlugin, IVmProvider)
class _Provider:
    def acquire(self, address):
        from qmesh.service.vm import acquire

        return acquire(address)


broker = _Provider()
