"""The pytest plugin. Every run of pytest loads it, so it imports the broker only for a test that asks for one."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import TYPE_CHECKING, Any, TypeVar

import pytest

if TYPE_CHECKING:
    from qmesh.testing.broker import TemporaryBroker
    from qmesh.testing.cluster import TemporaryCluster

T = TypeVar("T")


class _PlainImports:
    """pytest rewrites the asserts of every module in a plugin's package, so it would compile all of qmesh anew."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, path) if name.startswith("qmesh.") else None


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    finder = _PlainImports()
    sys.meta_path.insert(0, finder)
    early_config.add_cleanup(lambda: sys.meta_path.remove(finder))


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "qmesh(**settings): settings for qmesh's fixtures, as in retention='1h'")


@pytest.fixture
def qmesh_broker(request: pytest.FixtureRequest) -> Iterator[TemporaryBroker]:
    """A new qmesh broker on free loopback ports. Give it settings with `@pytest.mark.qmesh(retention="1h")`."""
    from qmesh.testing.broker import TemporaryBroker

    with _with_marked_settings(TemporaryBroker, request) as broker:
        yield broker


@pytest.fixture
def qmesh_cluster(request: pytest.FixtureRequest) -> Iterator[TemporaryCluster]:
    """A new replica set of three qmesh brokers, with `fail_over()` and `partition()`. It takes the same marker."""
    from qmesh.testing.cluster import TemporaryCluster

    with _with_marked_settings(TemporaryCluster, request) as cluster:
        yield cluster


def _with_marked_settings(make: Callable[..., T], request: pytest.FixtureRequest) -> T:
    from qmesh.service import OptionError

    settings: dict[str, Any] = {}
    for marker in request.node.iter_markers("qmesh"):  # the nearest comes first
        if marker.args:
            pytest.fail("@pytest.mark.qmesh takes only keywords, as in qmesh(retention='1h')", pytrace=False)
        settings = {**marker.kwargs, **settings}
    try:
        return make(**settings)
    except OptionError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
