"""Fuzz parsers with atheris, each target in a process of its own, and print a line of figures for each."""

import os
import re
import resource
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from subprocess import STDOUT, Popen

import click

from tests.fuzz.harness import INPUT_BYTES_MAX, run_in_time
from tests.fuzz.targets import TARGETS, load

MEMORY_BYTES_MAX = 2**30
HANG_SECONDS = 120  # for a loop in C, which the limit on each input can't interrupt


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(TARGETS))
@click.option("--seconds", default=600, show_default=True, help="For each target.")
@click.option("--jobs", default=2, show_default=True, help="How many targets run at once.")
@click.option("--folder", type=Path, help="Keeps logs, findings, and inputs for the next run.  [default: a new one]")
@click.option("--child", is_flag=True, hidden=True)
def main(names, seconds, jobs, folder, child):
    folder = folder or Path(tempfile.mkdtemp(prefix="qmesh-fuzz-"))
    if child:
        fuzz(*names, seconds, folder)
    with ThreadPoolExecutor(jobs) as pool:
        sys.exit(not all(list(pool.map(partial(supervise, seconds=seconds, folder=folder), names or TARGETS))))


def supervise(name, seconds, folder):
    """Whether the target lasted its time."""
    (folder / name).mkdir(parents=True, exist_ok=True)
    log, started = folder / f"{name}.log", time.monotonic()
    command = [sys.executable, "-m", "tests.fuzz", name, "--child", f"--seconds={seconds}", f"--folder={folder}"]
    with log.open("wb") as output:
        process = Popen(command, stdout=output, stderr=STDOUT)
        _, process.returncode, usage = os.wait4(process.pid, 0)
    done = re.search(rb"^Done (\d+) runs", log.read_bytes(), re.MULTILINE)
    passed = bool(done) and process.returncode == 0
    outcome = f"no finding in {int(done[1]):,} inputs" if passed else f"FAILED, see {log}"
    click.echo(
        f"{name}: {outcome}; {time.monotonic() - started:.0f} s, of which {usage.ru_utime + usage.ru_stime:.0f} s"
        f" on a CPU; {usage.ru_maxrss // 1024} MiB at most"
    )
    return passed


def fuzz(name, seconds, folder):
    """Ends the process."""
    import atheris

    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES_MAX, MEMORY_BYTES_MAX))
    with atheris.instrument_imports(include=["qmesh"]):
        target = load(name)
        corpus = target.corpus()
    for index, sample in enumerate(corpus):
        (folder / name / f"sample-{index}").write_bytes(sample)
    options = {
        "max_total_time": seconds,
        "max_len": INPUT_BYTES_MAX,
        "timeout": HANG_SECONDS,
        "artifact_prefix": folder / f"{name}-",
    }
    arguments = [sys.argv[0], str(folder / name), *(f"-{option}={value}" for option, value in options.items())]
    atheris.Setup(arguments, lambda data: run_in_time(target, data))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
