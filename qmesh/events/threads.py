"""The bus's threads are daemons, so that a handler which never returns cannot keep the process from ending."""

import asyncio
import threading
from collections.abc import Callable
from typing import Any

from qmesh.net import ChannelFuture

CANCEL_SECONDS = 2.0


def start_thread(name: str, function: Callable[..., object], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, name=f"qmesh-events-{name}", daemon=True)
    thread.start()
    return thread


class LoopThread:
    """An asyncio loop that runs on a thread of its own."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._stopped: ChannelFuture[None] = ChannelFuture()
        self._thread = start_thread("loop", self._run)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            asyncio.set_event_loop(self.loop)
            runner.get_loop().run_until_complete(asyncio.wrap_future(self._stopped, loop=self.loop))

    def stop(self) -> None:
        self._stopped.set_result(None)
        self._thread.join(CANCEL_SECONDS)
