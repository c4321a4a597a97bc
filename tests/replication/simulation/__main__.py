"""Run the simulation of a replica set on many seeds, or replay one and show each step."""

import sys

from tests.broker.store.simulation.__main__ import main
from tests.replication.simulation.run import simulate

if __name__ == "__main__":
    sys.exit(main(simulate, __doc__))
