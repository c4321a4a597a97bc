"""twistd, noting each run of the garbage collector in ./pauses as a line of its generation, start and end."""

import gc
import time

from twisted.scripts.twistd import run


def note(phase, about):
    global started
    if phase == "start":
        started = time.perf_counter()
    else:
        pauses.write(b"%d %f %f\n" % (about["generation"], started, time.perf_counter()))


if __name__ == "__main__":
    with open("pauses", "wb", buffering=0) as pauses:
        gc.callbacks.append(note)
        try:
            run()
        finally:
            gc.callbacks.remove(note)
