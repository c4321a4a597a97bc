"""Help for testing programs that use qmesh."""

from qmesh.testing.case import TestCase

__all__ = ["TestCase"]
