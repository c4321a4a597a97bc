"""Serves a twisted.web resource as a route's handler, so that it is behind the same login and limits as any other."""

# mypy: allow-untyped-calls

from collections.abc import AsyncGenerator
from typing import Any

from twisted.internet.defer import Deferred
from twisted.internet.error import ConnectionDone
from twisted.python.failure import Failure
from twisted.web import server
from twisted.web.resource import IResource, Resource

from qmesh.admin.call import Call
from qmesh.admin.errors import HttpError, bad_request
from qmesh.admin.replies import Reply


class Mount:
    """The handler for `resource` and its children at a path. They find the `Call` at `request.call`."""

    def __init__(self, segments: list[str], resource: IResource) -> None:
        for segment in reversed(segments):
            resource, child = Resource(), resource
            resource.putChild(segment.encode(), child)
        self._root = resource
        self._site: server.Site | None = None

    async def __call__(self, call: Call, **_: str) -> Reply:
        if self._site is None or self._site.reactor is not call.broker.loop.reactor:
            self._site = server.Site(self._root, reactor=call.broker.loop.reactor)
        body = _Channel(self._site, call).pieces()
        request: Any = await anext(body)
        headers = {
            name.decode(): [value.decode("latin-1") for value in values]
            for name, values in request.responseHeaders.getAllRawHeaders()
        }
        return Reply(body, headers.pop("Content-Type", ["application/octet-stream"])[0], request.code, headers)


class _Channel:
    """Stands for the `HTTPChannel` of one request, and keeps what the resource writes until the client has room."""

    factory = None

    def __init__(self, site: server.Site, call: Call) -> None:
        self.site, self.transport = site, self
        self._call = call
        self._written: list[bytes] = []
        self._has_headers = self._is_done = self._is_streaming = self._is_paused = self._has_client_gone = False
        self._producer: Any = None
        self._progress: Deferred[None] | None = None
        call.request.notifyFinish().addErrback(self._client_gone)

    async def pieces(self) -> AsyncGenerator[Any, None]:
        """The request once its reply has headers, and then the pieces of the reply's body."""
        request: Any = server.Request(self, parsePOSTFormSubmission=True)
        request.call, request.requestHeaders = self._call, self._call.headers
        request.parseCookies()
        request.gotLength(0)  # which keeps the body in memory
        request.handleContentChunk(self._call.body)
        try:
            # As HTTP/1.0 the reply is not cut into chunks here, since the real connection does that.
            request.requestReceived(self._call.request.method, self._call.request.uri, b"HTTP/1.0")
            while not self._has_headers:
                await self._wait()
            yield request
            while self._written or not self._is_done:
                if self._written:
                    written, self._written = self._written, []
                    yield b"".join(written)
                else:
                    await self._wait()
        finally:
            if not self._is_done:
                request.connectionLost(Failure(ConnectionDone()))
                if self._producer is not None:
                    self._producer.stopProducing()

    async def _wait(self) -> None:
        progress = self._progress = Deferred()
        if self._has_client_gone:
            self._wake()
        elif self._producer is not None and (self._is_paused or not self._is_streaming):
            self._is_paused = False
            self._producer.resumeProducing()
        await progress
        if self._has_client_gone:
            raise HttpError(400, "the client has gone")

    def _client_gone(self, _: object) -> None:
        self._has_client_gone = True
        self._wake()

    def _wake(self) -> None:
        progress, self._progress = self._progress, None
        if progress is not None:  # Later, since the resource is in the middle of a call.
            self._call.broker.loop.execute(progress.callback, None)

    def writeHeaders(self, *_: object) -> None:
        self._has_headers = True
        self._wake()

    def write(self, data: bytes) -> None:
        self._written.append(data)
        if self._producer is not None and self._is_streaming and not self._is_paused:
            self._is_paused = True
            self._producer.pauseProducing()
        self._wake()

    def requestDone(self, request: object) -> None:
        self._is_done = True
        self._wake()

    def registerProducer(self, producer: object, streaming: bool) -> None:
        self._producer, self._is_streaming, self._is_paused = producer, streaming, False
        self._wake()

    def unregisterProducer(self) -> None:
        self._producer = None

    def loseConnection(self) -> None:
        self._call.request.loseConnection()

    def getPeer(self) -> object:
        return self._call.request.client

    def getHost(self) -> object:
        return self._call.request.host

    def isSecure(self) -> bool:
        return bool(self._call.request.host.scheme == "tls")

    def _respondToBadRequestAndDisconnect(self) -> None:
        raise bad_request("the form can't be read: send it as multipart/form-data")
