"""Sends requests to the name servers, and fails over among them."""

import functools

from qmesh.client.errors import ClientError, UnreachableError
from qmesh.client.rocketmq.connections import REQUEST_SECONDS, Connection, Connections, explain
from qmesh.client.rocketmq.url import Cluster
from qmesh.client.tasks import Wakeup, gather
from qmesh.net import Address, ChannelFuture, EventLoop
from qmesh.protocols.rocketmq.wire.codes import Response
from qmesh.protocols.rocketmq.wire.frames import Command

PATIENCE_SECONDS = 0.5
"""How long one name server may be silent before the next is asked too."""

_LOOKUP_SECONDS = 3.0
_LOOKUP_BYTES_MAX = 64 * 1024
_LOOKUP_INTERVAL = 120.0
_LOOKUP_INTERVAL_AFTER_FAILURE = 1.0


class NameServers:
    def __init__(self, loop: EventLoop, cluster: Cluster, connections: Connections) -> None:
        self._loop = loop
        self._cluster = cluster
        self._connections = connections
        self._addresses = list(cluster.name_servers)
        self._looked_up_at = float("-inf")
        self._lookup_error = ""
        self._lookup_interval = _LOOKUP_INTERVAL
        self.lookup: ChannelFuture[None] = ChannelFuture.all_done([])
        """The latest HTTP look-up, which has a thread while it runs."""

    async def ask(self, code: int, fields: dict[str, str]) -> Command | None:
        """The first successful response, or None if those that answered don't know the topic.

        Name servers don't talk to each other, so one that has just restarted knows less than the rest.
        """
        await self._look_up_if_due()
        outcomes: dict[Address, Command | Exception] = {}
        wakeup = Wakeup(self._loop)

        def note(connection: Connection, outcome: Command | Exception) -> None:
            if isinstance(outcome, TimeoutError):
                connection.disconnect(politely=False)
            outcomes[connection.address] = outcome
            wakeup.set()

        unasked, count, is_unknown = self._addresses[::-1], len(self._addresses), False
        while len(outcomes) < count:
            if unasked:
                connection = self._connections.to(unasked.pop())
                connection.submit(Command(code, fields), functools.partial(note, connection), REQUEST_SECONDS)
            known = len(outcomes)
            await wakeup.wait(PATIENCE_SECONDS)
            for address, outcome in outcomes.items():
                if isinstance(outcome, Command) and outcome.code == Response.SUCCESS:
                    self._addresses.sort(key=address.__ne__)
                    return outcome
                is_unknown |= isinstance(outcome, Command) and outcome.code == Response.TOPIC_NOT_EXIST
            if is_unknown and not unasked and len(outcomes) == known:
                break
        if is_unknown:
            return None
        for address, outcome in outcomes.items():
            if isinstance(outcome, Command) and outcome.code == Response.NO_PERMISSION:
                raise explain(address, outcome)
        self._lookup_interval = _LOOKUP_INTERVAL_AFTER_FAILURE
        reasons = [str(explain(address, outcome)) for address, outcome in outcomes.items()]
        raise UnreachableError("; ".join(filter(None, [self._lookup_error, *reasons])))

    async def tell_all(self, code: int, fields: dict[str, str]) -> None:
        await self._look_up_if_due()
        await gather(self._connections.to(address).ask(Command(code, fields)) for address in self._addresses)

    async def _look_up_if_due(self) -> None:
        url, now = self._cluster.lookup_url, self._loop.clock.seconds()
        if url is not None and self.lookup.done() and now - self._looked_up_at >= self._lookup_interval:
            self._looked_up_at, self._lookup_interval = now, _LOOKUP_INTERVAL
            self.lookup = ChannelFuture.in_thread("qmesh-client-lookup", self._look_up, url)
        if not self._addresses:
            await self.lookup

    def _look_up(self, url: str) -> None:
        import http.client
        import urllib.request

        try:
            with urllib.request.urlopen(url, timeout=_LOOKUP_SECONDS) as response:
                listed = response.read(_LOOKUP_BYTES_MAX).decode().strip().partition("\n")[0]
            found = self._cluster.parse_servers(listed)
            if not found:
                raise ValueError("it lists no name server")
        except (OSError, ValueError, http.client.HTTPException, ClientError) as error:
            self._lookup_error = f"the look-up address {url.partition('?')[0]} failed: {error}"
        else:
            self._lookup_error = ""
            self._loop.run(self._adopt, found)

    def _adopt(self, found: tuple[Address, ...]) -> None:
        addresses = dict.fromkeys([*self._cluster.name_servers, *found])
        if set(addresses) != set(self._addresses):
            self._addresses = list(addresses)
