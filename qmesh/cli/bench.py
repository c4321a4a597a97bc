"""`qmesh bench`."""

import click

from qmesh.admin import wording
from qmesh.cli import output
from qmesh.cli.location import AMQP, ROCKETMQ, Location, ca_option
from qmesh.cli.prompts import json_option


@click.command(context_settings={"show_default": True})
@click.argument("url")
@click.option("--count", type=click.IntRange(1, 5_000_000), default=20_000, metavar="N", help="Messages to send.")
@click.option("--size", type=click.IntRange(16, 2**20), default=1024, metavar="BYTES", help="The size of each.")
@click.option("--in-flight", type=click.IntRange(1, 1024), default=256, metavar="N", help="Sent and not yet received.")
@click.option("--seconds", type=click.IntRange(1, 3600), default=30, metavar="N", help="Send for at most this long.")
@click.option("--amqp-version", default="0-9-1", metavar="VERSION", help="Or 0-8, 0-9 or 0-10.")
@ca_option
@json_option
def bench(
    url: str, count: int, size: int, in_flight: int, seconds: int, amqp_version: str, ca: str | None, as_json: bool
) -> None:
    """Publish and consume through an amqp:// or rocketmq:// URL, and report rate and latency.

    It uses a durable queue or a topic of its own, and removes it afterwards. Every message is confirmed, and received.
    One Python process does both, so a fast broker is faster than this shows. Use --in-flight 1 for the latency of an
    idle one.
    """
    from qmesh.cli.load import driver_for, run

    location = Location.given(url, ca, (*AMQP, *ROCKETMQ))
    with driver_for(location, in_flight, amqp_version) as driver, output.progress("Measuring", count) as advance:
        result = run(driver, count, size, in_flight, seconds, advance)

    rate = result.count / result.seconds
    latency = {name: result.latency_ms(share) for name, share in [("p50", 0.5), ("p99", 0.99), ("max", 1.0)]}
    if as_json:
        facts = {"protocol": driver.protocol, "messages": result.count, "size": size, "in_flight": in_flight}
        output.show_json(facts | {"seconds": result.seconds, "messages_per_second": rate, "latency_ms": latency})
        return
    cut_short = f", when the time for {count:,} ran out" if result.count < count else ""
    output.show_facts(
        {
            "Broker": f"{location} ({driver.protocol})",
            "Messages": f"{result.count:,} of {size:,} bytes in {result.seconds:.2f} s{cut_short}",
            "Rate": f"{rate:,.0f} a second, {wording.size(rate * size)}/s",
            "Latency": ", ".join(f"{name} {value:,.1f} ms" for name, value in latency.items())
            + f", with up to {in_flight:,} in flight",
        }.items()
    )
