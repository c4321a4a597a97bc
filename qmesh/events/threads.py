"""The bus's threads are daemons, so that a handler which never returns cannot keep the process from ending."""

import threading
from collections.abc import Callable
from typing import Any


def start_thread(name: str, function: Callable[..., object], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, name=f"qmesh-events-{name}", daemon=True)
    thread.start()
    return thread
