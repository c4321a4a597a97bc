"""Help for testing programs that use qmesh."""

from qmesh.testing.case import TestCase
from qmesh.testing.disk import SimulatedDisk

__all__ = ["SimulatedDisk", "TestCase"]
