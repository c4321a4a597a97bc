"""A server's TLS files, which are read again when they change. Open connections keep what they began with."""

import hashlib
import threading
from collections.abc import Callable, Hashable
from pathlib import Path

import attrs
import msgspec
from twisted.logger import Logger

from qmesh.net import NetError, ThreadEventLoop, TlsContext
from qmesh.plugin import StartupError
from qmesh.service.options import BrokerOptions

CHECK_SECONDS = 2.0

_log = Logger("qmesh")


class TlsFiles(msgspec.Struct, frozen=True):
    certificate: str | None
    key: str | None
    ca: str | None
    is_server: bool = False
    client_required: bool = False
    alpn: bytes | None = None

    def load(self) -> TlsContext:
        if self.is_server:
            assert self.certificate is not None
            return TlsContext.server(
                self.certificate, self.key, self.ca, client_required=self.client_required, alpn=self.alpn
            )
        return TlsContext.client(self.ca, self.certificate, self.key)

    def digests(self) -> list[bytes | None]:
        """Of their content, since a renewal may swap a link or keep the times."""
        return [_digest(path) for path in (self.certificate, self.key, self.ca) if path is not None]


@attrs.define(eq=False)
class _Use:
    label: str
    files_of: Callable[[BrokerOptions], TlsFiles]
    renewed: Callable[[], object]
    context: TlsContext = attrs.field(init=False)
    digests: list[bytes | None] = attrs.field(init=False)
    """Those of the files that were last tried, whether or not they could be used."""

    def read(self, options: BrokerOptions) -> tuple[list[bytes | None], TlsContext]:
        try:
            files = self.files_of(options)
            return files.digests(), files.load()  # in this order, so that a change between the two shows later
        except (NetError, OSError, ValueError) as error:
            raise StartupError(f"{self.label}: {error}") from error

    def renew(self, digests: list[bytes | None], context: TlsContext) -> None:
        self.digests, self.context.openssl, self.context.expires_at = digests, context.openssl, context.expires_at
        self.renewed()
        _log.info("{label} has taken up its new TLS files", label=self.label)


class Certificates:
    """Hands out `TlsContext`s, and renews them in place from a thread that starts with the first."""

    def __init__(self, options: BrokerOptions) -> None:
        self._options = options
        self._lock = threading.Lock()
        self._uses: dict[Hashable, _Use] = {}
        self._thread: ThreadEventLoop | None = None

    def context(
        self,
        label: str,
        files_of: Callable[[BrokerOptions], TlsFiles],
        variant: Hashable = None,
        renewed: Callable[[], object] = lambda: None,
    ) -> TlsContext:
        """The same `label` and `variant` give the same context. Errors and log lines begin with the label."""
        with self._lock:
            if (use := self._uses.get((label, variant))) is None:
                use = _Use(label, files_of, renewed)
                use.digests, use.context = use.read(self._options)
                self._uses[label, variant] = use
            if self._thread is None:
                self._thread = ThreadEventLoop("qmesh-certificates", kind="tasks", blocked_warning=None)
                self._thread.execute(self._thread.schedule_periodic, CHECK_SECONDS, self.check)
            return use.context

    def client(self, label: str) -> TlsContext:
        """For links to name servers, to which the broker shows its own certificate if they ask for one."""
        return self.context(label, lambda options: TlsFiles(options.tls_certificate, options.tls_key, options.tls_ca))

    def expiries(self) -> dict[str, float]:
        """By label. It takes no lock, which is held while files are read."""
        return {use.label: at for use in self._uses.copy().values() if (at := use.context.expires_at) is not None}

    def check(self) -> None:
        """Take up changed files. Those that can't be used, such as a certificate without its key, change nothing."""
        with self._lock:
            for use in self._uses.values():
                if (digests := use.files_of(self._options).digests()) != use.digests:
                    use.digests = digests
                    try:
                        use.renew(*use.read(self._options))
                    except (StartupError, OSError) as error:
                        _log.warn("The old TLS files stay in use for {reason}", reason=str(error))

    def reload(self, options: BrokerOptions) -> None:
        """Take up the files that `options` name, or raise `StartupError` and change none."""
        with self._lock:
            for use, (digests, context) in [(use, use.read(options)) for use in self._uses.values()]:
                if digests != use.digests:
                    use.renew(digests, context)
            self._options = options

    def close(self) -> None:
        if self._thread is not None:
            self._thread.shutdown()


def _digest(path: str) -> bytes | None:
    try:
        return hashlib.sha256(Path(path).read_bytes()).digest()
    except OSError:
        return None
