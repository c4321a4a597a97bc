"""All that a no-op handler does: count, and note the time at the start and the end of each batch."""

import itertools
import os
import time

_counter = itertools.count(1)
_batch = int(os.environ.get("BATCH", "1"))


def tally():
    count = next(_counter)
    if count == 1 or count % _batch == 0:
        os.write(1, f"handled {count} at {time.time()};\n".encode())
