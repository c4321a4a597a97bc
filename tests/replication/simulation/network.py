"""Links that behave as TCP does: in order, late while a route is cut, and reset by a process that is killed."""

from collections import deque

from zope.interface import implementer

from qmesh.replication import messages
from qmesh.replication.interfaces import IConnector, ILink

LATENCY_SECONDS = 0.001
_CONNECT, _CLOSE = "connect", "close"


class Network:
    def __init__(self, world, trace, counts):
        self.world, self.trace, self.counts = world, trace, counts
        self.listeners = {}
        """By address: a process and its node."""
        self.cuts = set()
        """The (from, to) pairs between which nothing passes."""
        self.links = []
        self.tamper = None
        """Given the sender's name, the receiver's and each message, if it is set. It returns the message to send."""

    def heal(self, cuts):
        self.cuts -= set(cuts)
        for link in self.links:
            link.transmit()

    def reset(self, name):
        """Break a node's links, with whatever is on its way, as a firewall that forgets them does."""
        for link in [each for each in self.links if name in (each.source, each.target)]:
            link.reset()

    def process_ended(self, process, is_noticed):
        """The kernel closes the links of a process that was killed. After a power cut the peers hear nothing."""
        self.listeners.pop(process.name, None)
        for link in [each for each in self.links if each.process is process]:
            self.links.remove(link)
            if is_noticed:
                link.close()


@implementer(IConnector)
class Connector:
    def __init__(self, network, process):
        self._network, self._process = network, process

    def connect(self, address, handler):
        ours, theirs = (
            Link(self._network, self._process.name, address),
            Link(self._network, address, self._process.name),
        )
        ours.peer, theirs.peer = theirs, ours
        ours.process, ours.handler = self._process, handler
        ours.post(_CONNECT)
        return ours


@implementer(ILink)
class Link:
    """One end of a connection."""

    def __init__(self, network, source, target):
        self.source, self.target = source, target
        self.process = self.handler = self.peer = None
        self.is_open = True
        self._network, self._world = network, network.world
        self._outbox, self._inbox = deque(), deque()
        self._arrival = 0.0
        network.links.append(self)

    def send(self, message):
        if self.is_open:
            if self._network.tamper is not None:
                message = self._network.tamper(self.source, self.target, message)
            self.post(messages.encode(message))

    def close(self):
        if self.is_open:
            self.is_open = False
            self.post(_CLOSE)

    def post(self, packet):
        self._outbox.append(packet)
        self.transmit()

    def reset(self):
        self._outbox.clear()
        self._inbox.clear()
        self._arrive(_CLOSE)

    def transmit(self):
        world = self._world
        while self._outbox and (self.source, self.target) not in self._network.cuts:
            self._arrival = max(self._arrival, world.now + world.latency(LATENCY_SECONDS))
            world.call_at(self._arrival, None, self.peer._arrive, self._outbox.popleft())

    def _arrive(self, packet):
        if packet is _CONNECT and self.source in self._network.listeners:
            self.process = self._network.listeners[self.source][0]
        if self.process is None or not self.process.is_alive:
            if self.process is None or self.source in self._network.listeners:
                self.close()
        elif self.process.held is None and not self._inbox:
            self._world.running = self.process
            self._receive(packet)
        else:
            self._inbox.append(packet)
            self.process.execute(lambda: self._inbox and self._receive(self._inbox.popleft()))

    def _receive(self, packet):
        if not self.is_open:
            return
        if packet is _CONNECT:
            self.handler = self._network.listeners[self.source][1].accept(self)
        elif packet is _CLOSE:
            self.is_open = False
            if self.handler is not None:
                self.handler.link_closed("the connection was lost")
        else:
            message = messages.decode(packet)
            self._network.trace("from", self.target, message)
            if isinstance(message, messages.Install):
                self._network.counts["packed segments mirrored"] += sum(each.packed for each in message.install)
            elif isinstance(message, messages.Truncate):
                self._network.counts["tails cut from followers"] += 1
            self.handler.message_received(message)
