"""An exchange that gives each message to the next of its bindings in turn."""

from collections import deque

from zope.interface import implementer

from qmesh.plugin import IMatcher


@implementer(IMatcher)
class RoundRobin:
    cacheable = False  # The same key goes a different way each time.

    def __init__(self, arguments, find_type):
        self.bindings = deque()

    def add(self, binding):
        self.bindings.append(binding)

    def remove(self, binding):
        self.bindings.remove(binding)

    def match(self, routing_key, message):
        self.bindings.rotate(-1)
        return [self.bindings[-1]] if self.bindings else []
