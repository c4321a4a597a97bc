"""What the operating system says of this process. A value that it doesn't give is None."""

import os
from pathlib import Path

_PROC = Path("/proc/self")


def resident_bytes() -> int | None:
    status = _PROC / "statm"
    return int(status.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") if status.exists() else None


def open_descriptors() -> int | None:
    """Linux gives the count as the folder's size from 6.2 on, which spares listing thousands of sockets."""
    folder = _PROC / "fd"
    return (folder.stat().st_size or len(os.listdir(folder))) if folder.exists() else None


def descriptors_max() -> int | None:
    return os.sysconf("SC_OPEN_MAX") if os.name == "posix" else None
