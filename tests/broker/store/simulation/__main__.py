"""Run the store's simulation on many seeds, or replay one and show each step."""

import argparse
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from rich.console import Console
from rich.progress import track

from tests.broker.store.simulation.run import simulate
from tests.broker.store.simulation.worker import start_worker, try_seed


def main(simulate, description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int, default=10_000, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to start from")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many processes to use")
    parser.add_argument("--replay", type=int, metavar="SEED")
    options = parser.parse_args()
    if options.replay is not None:
        start_worker()
        simulate(options.replay, print)
        return 0

    counts, failed_count = Counter(), 0
    with ProcessPoolExecutor(options.jobs, initializer=start_worker) as pool:
        seeds = range(options.first, options.first + options.seeds)
        results = pool.map(partial(try_seed, simulate), seeds, chunksize=20)
        for result in track(results, "Seeds", options.seeds, console=Console(stderr=True)):
            if isinstance(result, str):
                print(result, flush=True)
                failed_count += 1
            else:
                counts += result
    for what, count in sorted(counts.items()):
        print(f"{count:>12,} {what}")
    print(f"{options.seeds - failed_count:,} seeds passed, {failed_count:,} failed")
    return 1 if failed_count else 0


if __name__ == "__main__":
    sys.exit(main(simulate, __doc__))
