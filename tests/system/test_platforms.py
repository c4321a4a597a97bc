"""What differs between systems. `make wine` runs this on Windows' Python, and macOS is played by its documentation."""

import errno
import json
import os
import socket
import ssl
import sys
import threading
from contextlib import closing
from unittest import mock, skipIf

from qmesh import Message, Producer, PullConsumer, amqp_connect, net, platforms
from qmesh.broker import FileDisk
from qmesh.testing import TestCase
from tests.net.support import Echo, NetTestCase, Probe, certificates
from tests.support.platforms import IS_WINDOWS, posix_only
from tests.support.processes import run
from tests.support.server import QmeshProcess

# Wine has no console to press Ctrl-C in, so the server does that to itself once a file appears.
INTERRUPTIBLE = """
import os, pkgutil, signal, sys, threading, time

def interrupt():
    while not os.path.exists("interrupt"):
        time.sleep(0.05)
    signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore it
threading.Thread(target=interrupt, daemon=True).start()
pkgutil.resolve_name(sys.argv.pop(1))()
"""


class ServerTests(TestCase):
    def start(self, *command):
        self.server = QmeshProcess()
        listeners = [f"--{name}={port}" for name, port in self.server.port_of.items()]
        self.server.command = [sys.executable, "-c", INTERRUPTIBLE, *command, *listeners]
        return self.enterContext(self.server)

    def qmesh(self, *words):
        return run(sys.executable, "-m", "qmesh", *words, env={"QMESH_URL": self.server.http_url})

    def interrupt(self):
        (self.server.folder / "interrupt").touch()
        status = self.server.wait()
        self.assertIn("Stopped", self.server.log)
        return status

    def test_qmesh_serve_keeps_messages_through_a_kill_and_stops_cleanly(self):
        server, copy = self.start("qmesh.cli:main", "serve"), self.make_folder() / "copy of año"
        with amqp_connect(server.amqp_url) as amqp, Producer(server.rocketmq_url) as producer:
            amqp.declare_queue("jobs")
            amqp.publish("", "jobs", b"a\r\n\x1a\n")
            producer.send(Message("orders", "año"))
        server.kill()
        server.start()
        with amqp_connect(server.amqp_url) as amqp:
            self.assertEqual(amqp.get("jobs").body, b"a\r\n\x1a\n")
        with PullConsumer(server.rocketmq_url, group="billing", topics={"orders": "*"}) as consumer:
            self.assertEqual([each.body.decode() for each in consumer.poll(timeout=60)], ["año"])
        self.assertRegex(self.qmesh("status"), r"Memory +[\d.]+ MB")
        self.qmesh("backup", copy)
        self.assertEqual(self.interrupt(), 0)
        self.assertIn("sound and holds 2 messages", self.qmesh("verify", copy))
        self.assertEqual(json.loads(self.qmesh("user", "list", "--json", "--data", server.data)), [])

    def test_twistd_serves_too(self):
        self.start("twisted.scripts.twistd:run", "-n", "qmesh")
        self.assertIn("running", self.qmesh("status"))
        self.interrupt()


class SocketTests(NetTestCase):
    def test_a_refused_connection_is_named(self):
        closed = self.enterContext(socket.socket())
        closed.bind(("127.0.0.1", 0))
        self.assert_refused(net.ConnectError, "refused", self.connect, Probe(), closed.getsockname()[1])

    def test_a_loop_of_the_default_kind_serves_more_sockets_than_select_takes(self):
        platforms.allow_more_open_files()
        self.group = self.make_group()
        port = self.listen(Echo(), "127.0.0.1:0").port
        for _ in range(600):
            peer = self.enterContext(socket.create_connection(("127.0.0.1", port), timeout=60))
        peer.sendall(b"x")
        self.assertEqual(peer.recv(1), b"x")

    @posix_only
    def test_a_select_loop_drops_only_the_sockets_that_it_cannot_watch(self):
        platforms.allow_more_open_files()
        self.group, near = self.make_group(kind="select"), Probe()
        port = self.listen(Echo(), "127.0.0.1:0").port
        channel = self.connect(near, port)
        while self.enterContext(socket.socket()).fileno() < 1024:
            pass
        self.assert_refused(net.ConnectError, "first 1024 descriptors", self.connect, Probe(), f"127.0.0.1:{port}")
        with socket.create_connection(("127.0.0.1", port), timeout=10) as late:
            self.assertEqual(late.recv(1), b"")
        channel.write_and_flush(b"x")
        self.assertEqual(near.read(1), b"x")

    def test_without_unix_sockets_the_refusal_names_the_cure(self):
        self.patch(platforms, "HAS_UNIX_SOCKETS", False)
        self.assert_refused(net.NetError, "use tcp://", self.listen, Echo(), "unix:///run/qmesh")

    def test_tls_trusts_the_authorities_of_windows_and_macos(self):
        files = certificates()
        self.enterContext(mock.patch.dict(os.environ))
        for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
            os.environ.pop(name, None)
        port = self.listen(Echo(), "tls://localhost:0", tls=net.TlsContext.server(files.server)).port
        url = f"tls://localhost:{port}"
        self.assertRaises(net.NetError, self.assert_echoes, url, tls=net.TlsContext.client())
        store = [(ssl.PEM_cert_to_DER_cert(files.ca.read_text()), "x509_asn", True)]
        with (
            mock.patch("ssl.enum_certificates", return_value=store, create=True),
            mock.patch.object(platforms, "_MACOS_AUTHORITIES", files.ca),
            mock.patch.object(platforms, "sys", platform="win32" if IS_WINDOWS else "darwin"),
        ):
            trusting, narrowed = net.TlsContext.client(), platforms.client_ssl_context(files.other_ca)
        self.assert_echoes(url, tls=trusting)
        self.assertEqual(len(narrowed.get_ca_certs()), 1)


class FileTests(TestCase):
    def test_a_file_is_replaced_and_deleted_though_a_reader_has_it_for_a_moment(self):
        disk = FileDisk(self.make_folder())
        for name in ("old", "new"):
            disk.create(name).close()
        for change in (lambda: disk.rename("new", "old"), lambda: disk.delete("old")):
            reader = threading.Timer(0.05, disk.open("old").close)
            reader.start()
            change()
            reader.join()
        self.assertEqual(os.listdir(disk.folder), [])


@skipIf(IS_WINDOWS, "it patches modules that Windows lacks")
class MacosTests(TestCase):
    def setUp(self):
        self.enterContext(mock.patch.object(platforms, "sys", platform="darwin"))

    def test_only_a_disk_without_full_sync_gets_a_plain_one(self):
        fcntl = self.enterContext(mock.patch("fcntl.fcntl"))
        fsync = self.enterContext(mock.patch("os.fsync"))
        self.enterContext(mock.patch("fcntl.F_FULLFSYNC", 51, create=True))
        with closing(FileDisk(self.make_folder()).create("file")) as file:
            file.sync()
            fcntl.assert_called_once_with(mock.ANY, 51)
            fcntl.side_effect = OSError(errno.EIO, "Input/output error")
            self.assertRaises(OSError, file.sync)
            fsync.assert_not_called()
            fcntl.side_effect = OSError(errno.ENOTSUP, "Operation not supported")
            file.sync()
            fsync.assert_called_once()

    def test_the_limit_on_open_files_rises_to_open_max_and_never_falls(self):
        unlimited = 2**63 - 1
        for soft, hard, wanted in [(256, unlimited, 10_240), (256, 4096, 4096), (50_000, unlimited, 50_000)]:
            with mock.patch("resource.getrlimit", return_value=(soft, hard)), mock.patch("resource.setrlimit") as put:
                platforms.allow_more_open_files()
            put.assert_called_once_with(mock.ANY, (wanted, hard))
