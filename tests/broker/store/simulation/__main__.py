"""Run the store's simulation on many seeds, or replay one and show each step."""

import argparse
import sys
from collections import Counter

from rich.console import Console
from rich.progress import track
from twisted.logger import globalLogBeginner

from tests.broker.store.simulation.run import SeedFailed, simulate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to start from")
    parser.add_argument("--replay", type=int, metavar="SEED")
    options = parser.parse_args()
    globalLogBeginner.beginLoggingTo([], redirectStandardIO=False)
    if options.replay is not None:
        simulate(options.replay, print)
        return 0

    counts, failed_count = Counter(), 0
    for seed in track(range(options.first, options.first + options.seeds), "Seeds", console=Console(stderr=True)):
        try:
            counts += simulate(seed)
        except SeedFailed as failure:
            print(failure)
            failed_count += 1
    for what, count in sorted(counts.items()):
        print(f"{count:>12,} {what}")
    print(f"{options.seeds - failed_count:,} seeds passed, {failed_count:,} failed")
    return 1 if failed_count else 0


if __name__ == "__main__":
    sys.exit(main())
