"""The pytest plugin. Every run of pytest loads it, so it imports the broker only for a project that asks for one."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import TYPE_CHECKING, Any, TypeVar

import pytest

from qmesh.testing import shared

if TYPE_CHECKING:
    from qmesh.testing import TemporaryBroker, TemporaryCluster

T = TypeVar("T")

_URL_NAMES = ("amqp_url", "rocketmq_url", "nameserver_address", "grpc_address", "http_url", "vm_url")


class _PlainImports:
    """pytest rewrites the asserts of every module in a plugin's package, so it would compile all of qmesh anew."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, path) if name.startswith("qmesh.") else None


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("qmesh_env", "variables that name qmesh's shared broker, as in BROKER_URL={amqp_url}", "linelist")
    parser.addini("qmesh_settings", "settings for all of qmesh's fixtures, as in retention=1h", "linelist")


@pytest.hookimpl(tryfirst=True)  # pytest-django imports the project's settings in this hook.
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    finder = _PlainImports()
    sys.meta_path.insert(0, finder)
    early_config.add_cleanup(lambda: sys.meta_path.remove(finder))
    shared.project_settings = _rooted(early_config, _assignments(early_config, "qmesh_settings"))
    if variables := _assignments(early_config, "qmesh_env"):
        _export(early_config, variables)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "qmesh(**settings): settings for qmesh's fixtures, as in retention='1h'")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup() -> None:
    """Any test can reach the shared broker through its application, and what its fixtures publish must stay."""
    if shared.started is not None:
        shared.started.reset()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if report.failed and report.when != "teardown" and "qmesh.testing.broker" in sys.modules:
        report.sections += _describe_brokers(getattr(item, "funcargs", None) or {})


@pytest.fixture
def qmesh_broker(request: pytest.FixtureRequest) -> Iterator[TemporaryBroker]:
    """A new qmesh broker on free loopback ports. Give it settings with `@pytest.mark.qmesh(retention="1h")`."""
    from qmesh.testing import TemporaryBroker

    with _with_marked_settings(TemporaryBroker, request) as broker:
        yield broker


@pytest.fixture
def qmesh_shared_broker(request: pytest.FixtureRequest) -> Iterator[TemporaryBroker]:
    """One qmesh broker for the whole run, which is emptied between tests and keeps its URLs and connections."""
    if request.node.get_closest_marker("qmesh") and not {"qmesh_broker", "qmesh_cluster"} & {*request.fixturenames}:
        cure = "put the settings under qmesh_settings in pytest's configuration, or use qmesh_broker"
        pytest.fail(f"@pytest.mark.qmesh can't change the shared broker: {cure}", pytrace=False)
    broker = shared.shared_broker()
    yield broker
    broker.reset()  # so that no fault of this test is in the way when wider fixtures end


@pytest.fixture
def qmesh_cluster(request: pytest.FixtureRequest) -> Iterator[TemporaryCluster]:
    """A new replica set of three qmesh brokers, with `fail_over()` and `partition()`. It takes the same marker."""
    from qmesh.testing import TemporaryCluster

    with _with_marked_settings(TemporaryCluster, request) as cluster:
        yield cluster


def _describe_brokers(fixtures: dict[str, object]) -> Iterator[tuple[str, str]]:
    from qmesh.testing import TemporaryBroker

    named = {value: name for name, value in fixtures.items() if isinstance(value, TemporaryBroker)}
    if shared.started is not None:
        named[shared.started] = "qmesh_shared_broker"
    for broker, name in named.items():
        try:
            text = broker.describe() or "The broker is empty"
        except Exception as error:  # It would end the whole run.
            text = f"The broker can't be read: {error!r}"
        yield f"Contents of {name}", text


def _assignments(config: pytest.Config, option: str) -> dict[str, str]:
    found = {}
    for line in config.getini(option):
        name, equals, value = line.partition("=")
        if not (name.strip() and equals):
            raise pytest.UsageError(f"{option}: write NAME=VALUE, not {line!r}")
        found[name.strip()] = value.strip()
    return found


def _rooted(config: pytest.Config, settings: dict[str, Any]) -> dict[str, Any]:
    """A definitions file is found from pytest's root folder, wherever pytest was started."""
    path = settings.get("definitions")
    is_path = path and isinstance(path, str | os.PathLike)
    return settings | {"definitions": config.rootpath / os.path.expanduser(str(path))} if is_path else settings


def _export(config: pytest.Config, variables: dict[str, str]) -> None:
    """Each xdist worker does this for itself, and so replaces the values that it inherits."""
    from qmesh.plugin import OptionError, StartupError

    environment = pytest.MonkeyPatch()
    config.add_cleanup(environment.undo)
    try:
        broker = shared.shared_broker()
        for name, template in variables.items():
            environment.setenv(name, _fill_in(template, broker))
    except (OptionError, StartupError) as error:
        raise pytest.UsageError(f"qmesh_settings: {error}") from None


def _fill_in(template: str, broker: TemporaryBroker) -> str:
    used = [name for name in _URL_NAMES if f"{{{name}}}" in template]
    if not used:
        choices = ", ".join(f"{{{name}}}" for name in _URL_NAMES)
        raise pytest.UsageError(f"qmesh_env: {template!r} names no address of the broker: use one of {choices}")
    for name in used:
        template = template.replace(f"{{{name}}}", getattr(broker, name))
    return template


def _with_marked_settings(make: Callable[..., T], request: pytest.FixtureRequest) -> T:
    from qmesh.plugin import OptionError

    settings: dict[str, Any] = {}
    for marker in request.node.iter_markers("qmesh"):  # the nearest comes first
        if marker.args:
            pytest.fail("@pytest.mark.qmesh takes only keywords, as in qmesh(retention='1h')", pytrace=False)
        settings = {**marker.kwargs, **settings}
    try:
        return make(**shared.project_settings | _rooted(request.config, settings))
    except OptionError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
