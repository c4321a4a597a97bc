"""docs/examples/plugin, installed by pip beside qmesh and uninstalled again."""

import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pika
import pytest

from tests.support.processes import LOOPBACK, PATIENCE, free_port, run
from tests.support.server import SCRIPTS, QmeshProcess

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "plugin"


def scratch_environment(folder):
    """The scripts folder of a virtual environment that sees our packages, and installs into its own."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "ours.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    scripts = folder / "bin"
    (scripts / "twistd").write_text(f"#!{scripts / 'python'}\n{(SCRIPTS / 'twistd').read_text()}")
    (scripts / "twistd").chmod(0o755)
    return scripts


def test_it_is_installed_used_and_uninstalled(tmp_path):
    scripts, port = scratch_environment(tmp_path / "venv"), free_port()
    pip = [sys.executable, "-m", "pip", "--python", scripts / "python"]
    show_help, data = [scripts / "twistd", "qmesh", "--help"], f"--data={tmp_path / 'data'}"
    (tmp_path / "passwords").mkdir()
    (tmp_path / "passwords" / "ann").write_text("sesame")

    run(*pip, "install", "--no-deps", EXAMPLE)
    assert "--lines ADDRESS" in run(*show_help, cwd=tmp_path)
    flags, variables = [data, f"--lines={port}", f"--auth=folder:{tmp_path}/passwords"], {"QMESH_LINES_BYTES_MAX": "99"}
    with QmeshProcess(*flags, scripts=scripts, env=variables) as server:
        with pika.BlockingConnection(pika.URLParameters(server.amqp_url)) as connection:
            channel = connection.channel()
            channel.exchange_declare("work", "x-round-robin", durable=True)
            for queue in "ab":
                channel.queue_declare(queue, durable=True)
                channel.queue_bind(queue, "work")
        with socket.create_connection((LOOPBACK, port), PATIENCE) as peer, peer.makefile("rb") as replies:
            peer.sendall(b"LOGIN ann sesame\n" + b"".join(b"PUB work key %d\n" % number for number in range(10)))
            assert [replies.readline() for _ in range(11)] == [b"OK\n"] * 11
            peer.sendall(bytes(200))
            assert b"limit of 99 bytes" in replies.readline()

    run(*pip, "uninstall", "--yes", "qmesh-lines")
    assert "--lines" not in run(*show_help, cwd=tmp_path)
    refused = subprocess.run([scripts / "twistd", "qmesh", "--lines=0"], cwd=tmp_path, capture_output=True, text=True)
    assert (refused.returncode, "No such option" in refused.stderr) == (1, True)
    with (
        QmeshProcess(data, scripts=scripts) as server,
        pika.BlockingConnection(pika.URLParameters(server.amqp_url)) as connection,
    ):
        channel = connection.channel()
        drained = {queue: list(iter(lambda each=queue: channel.basic_get(each, True)[2], None)) for queue in "ab"}
        assert drained == {"a": [b"0", b"2", b"4", b"6", b"8"], "b": [b"1", b"3", b"5", b"7", b"9"]}
        channel.confirm_delivery()
        with pytest.raises(pika.exceptions.AMQPError, match="x-round-robin"):
            channel.basic_publish("work", "", b"refused")
