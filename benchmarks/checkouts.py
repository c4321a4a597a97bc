"""This checkout beside another, under the AMQP workloads: `python -m benchmarks.checkouts FOLDER [WORKLOAD...]`.

`git worktree add FOLDER COMMIT` makes the other checkout. Both brokers run on this Python with its packages. After a
warm-up they take turns, and each figure is the median of its runs.
"""

from pathlib import Path

from benchmarks import amqp
from benchmarks.measure import Bar, Result, parser_for, report
from benchmarks.workloads import WORKLOADS, Target
from tests.support.server import QmeshProcess

HERE = Path(__file__).parent.parent


def results(arguments=None):
    parser = parser_for(__doc__, rounds=5)
    parser.add_argument("folder", type=Path, help="the root of the other checkout")
    options = amqp.parse_workloads(parser, arguments)
    folder = options.folder.absolute()
    if not (folder / "qmesh" / "__init__.py").exists():
        parser.error(f"{folder} is not a checkout of qmesh")

    with QmeshProcess(env={"PYTHONPATH": str(HERE)}) as this, QmeshProcess(env={"PYTHONPATH": str(folder)}) as other:
        targets = {"this": Target(this, this.amqp_port), "other": Target(other, other.amqp_port)}
        for name, about, table in amqp.tables(targets, options):
            ratio = table["this"]["per_cpu_s"] / table["other"]["per_cpu_s"]
            yield Result(name, about, table, [Bar(WORKLOADS[name].about, ratio, at_least=1, peer=folder.name)])


if __name__ == "__main__":
    report(results())
