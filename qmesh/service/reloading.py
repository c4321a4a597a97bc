"""Taking up new settings without a restart."""

from collections.abc import Callable

import attrs
from twisted.internet.defer import Deferred
from twisted.logger import Logger

from qmesh.broker.settings import ReloadReport
from qmesh.net import ChannelFuture
from qmesh.net.future import refuse_to_block
from qmesh.plugin import OptionError, StartupError
from qmesh.service.lifecycle import BlockingService
from qmesh.service.options import BrokerOptions, settings_for

_log = Logger("qmesh")


class ReloadableService(BlockingService):
    def __init__(self, options: BrokerOptions) -> None:
        super().__init__()
        self.options = options
        """Those in effect."""
        self.read_options: Callable[[], BrokerOptions] = lambda: self.options
        """Where a reload gets its settings. A server puts here what reads its file again."""

    def reload(self, options: BrokerOptions | None = None) -> ReloadReport:
        """Take up the settings that can change, and the files that they name. If any is bad, nothing changes."""
        refuse_to_block("reloading a broker")
        with self._turn:
            report = ReloadReport(self.options.node or self.options.name)
            try:
                self._reload(options or self.read_options(), report)
            except (OptionError, StartupError) as error:
                _log.error("Nothing was reloaded: {reason}", reason=str(error))
                return ReloadReport(report.node, error=str(error))
        _log.info("Reloaded the settings. Changed: {names}", names=", ".join(report.changed) or "none")
        if report.needs_restart:
            _log.warn("These settings change only with a restart: {names}", names=", ".join(report.needs_restart))
        return report

    def reload_in_thread(self) -> Deferred[ReloadReport]:
        """`reload`, for a caller on an event loop."""
        return ChannelFuture.in_thread("qmesh-reload", self.reload).as_deferred()

    def _reload(self, wanted: BrokerOptions, report: ReloadReport) -> None:
        if not self.running:
            raise StartupError("the broker is not running: start it")
        declared = settings_for([*self.options.listener_settings, *wanted.listener_settings], self.options.plugins)
        for name, setting in declared.items():
            if getattr(wanted, name) != getattr(self.options, name):
                (report.changed if setting.is_reloadable else report.needs_restart).append(name)
        options = attrs.evolve(self.options, **{name: getattr(wanted, name) for name in report.changed})
        if self._take_up(options) and "definitions" not in report.changed:
            report.changed.append("definitions")
        self.options = options

    def _take_up(self, options: BrokerOptions) -> bool:
        """Put `options` in effect, or raise `StartupError` first. Returns whether the definitions have changed."""
        raise NotImplementedError
