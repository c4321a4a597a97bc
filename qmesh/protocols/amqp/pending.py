"""The commands of one channel or session that wait behind an earlier one."""

from collections import deque
from typing import Generic, TypeVar

from qmesh.protocols.amqp.flow import FlowControl

Command = TypeVar("Command")

OBJECT_BYTES = 200
"""What a command, and each message in one, is taken to cost besides its bytes."""


class PendingCommands(Generic[Command]):
    """A queue of commands. The connection's `FlowControl` counts their size, and stops reading when it is too great."""

    def __init__(self, flow: FlowControl) -> None:
        self._flow = flow
        self.commands: deque[Command] = deque()
        """The next first. Change it only through the methods here."""
        self._sizes: deque[int] = deque()

    def add(self, command: Command, size: int) -> None:
        self.commands.append(command)
        self._sizes.append(OBJECT_BYTES + size)
        self._flow.held_bytes += OBJECT_BYTES + size

    def take(self) -> tuple[Command, int]:
        """The first, and the size with which it was added."""
        size = self._sizes.popleft()
        self._flow.held_bytes -= size
        return self.commands.popleft(), size - OBJECT_BYTES

    def put_back(self, command: Command, size: int) -> None:
        self.add(command, size)
        self.commands.rotate()
        self._sizes.rotate()

    def take_all(self) -> list[Command]:
        return [self.take()[0] for _ in range(len(self.commands))]
