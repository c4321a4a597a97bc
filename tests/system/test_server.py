"""Servers and vm brokers as real processes."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import textwrap

import pika
import psutil

from qmesh.net import ConnectError, hold_vm
from qmesh.testing import TestCase
from tests.support.processes import LOOPBACK, ServerProcess, free_port, is_listening, run, wait_until
from tests.support.server import SCRIPTS, QmeshProcess

FREE_PORTS = ["--amqp=0", "--rocketmq=0", "--nameserver=0", "--http=0"]
TWISTD = [SCRIPTS / "twistd", "-n", "qmesh"]
TWIST = [SCRIPTS / "twist", "qmesh"]
SERVE = [SCRIPTS / "qmesh", "serve"]


def connect_as_told(server):
    server.wait_for_log(" is ready")
    return pika.BlockingConnection(pika.URLParameters(re.search(r"amqp://\S+", server.log)[0]))


class ServerTests(TestCase):
    timeout = 300

    def assert_serves_and_stops(self, command, stop_signal, status):
        server = self.enterContext(ServerProcess([*command, *FREE_PORTS]))
        channel = connect_as_told(server).channel()
        channel.queue_declare("jobs", durable=True)
        self.assertIn(str(server.folder / "qmesh-data" / "server"), server.log)
        self.assertIn("rocketmq://127.0.0.1:", server.log)
        # Nothing waits for this message, so only the final sync keeps it.
        channel.basic_publish("", "jobs", b"unconfirmed", pika.BasicProperties(delivery_mode=2))
        channel.basic_qos(prefetch_count=1)

        os.kill(server.pid, stop_signal)
        self.assertEqual(server.wait(), status, server.log)
        self.assertRaises(pika.exceptions.ConnectionClosedByBroker, channel.queue_declare, "late")
        self.assertNotIn("Traceback", server.log)
        with connect_as_told(server.start()) as connection:
            delivery, _, body = connection.channel().basic_get("jobs")
        self.assertEqual((body, delivery.redelivered), (b"unconfirmed", False))

    def test_twistd(self):
        self.assert_serves_and_stops(TWISTD, signal.SIGTERM, -signal.SIGTERM)

    def test_twist(self):
        self.assert_serves_and_stops(TWIST, signal.SIGTERM, -signal.SIGTERM)

    def test_serve(self):
        # A test run in the background ignores Ctrl-C, and its children would inherit that.
        self.addCleanup(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        self.assert_serves_and_stops(SERVE, signal.SIGINT, 0)

    def last_words(self, *command):
        with ServerProcess(command) as server:
            self.assertEqual(server.wait(), 1, server.log)
            self.assertNotIn("Traceback", server.log)
            self.assertFalse((server.folder / "twistd.pid").exists())
            return server.log.splitlines()[-1]

    def test_a_taken_port_takes_one_line(self):
        port = self.enterContext(socket.create_server((LOOPBACK, 0))).getsockname()[1]
        for command in (TWISTD, TWIST, SERVE):
            line = self.last_words(*command, *FREE_PORTS[1:], f"--amqp={port}")
            self.assertRegex(line, f"qmesh: amqp: .*{port}.*already in use.*choose another")

    def test_a_twistd_that_logs_elsewhere_still_tells_the_terminal(self):
        port = self.enterContext(socket.create_server((LOOPBACK, 0))).getsockname()[1]
        for flags in ([], ["-n", "--logfile=server.log"]):
            with ServerProcess([SCRIPTS / "twistd", *flags, "qmesh", *FREE_PORTS[1:], f"--amqp={port}"]) as server:
                self.assertEqual(server.wait(), 1, server.log)
                self.assertRegex(server.log.splitlines()[0], "^qmesh: amqp: .*already in use.*choose another")

    def test_a_daemon_lets_go_of_the_terminal_and_stops_cleanly(self):
        folder = self.make_folder()
        run(SCRIPTS / "twistd", "qmesh", *FREE_PORTS, cwd=folder)  # It returns once nobody holds its output open.
        wait_until(lambda: " is ready" in (folder / "twistd.log").read_text(), "the daemon")
        os.kill(int((folder / "twistd.pid").read_text()), signal.SIGTERM)
        wait_until(lambda: not (folder / "twistd.pid").exists(), "the pid file to go")

    def test_a_folder_in_use_names_its_holder_to_servers_and_vm_clients(self):
        with QmeshProcess() as holder:
            expected = f"in use by process {holder.pid}.*qmesh serve"
            self.assertRegex(self.last_words(*TWISTD, *FREE_PORTS, "--data", holder.data), expected)
            self.assertRegex(str(self.assertRaises(ConnectError, hold_vm, f"vm://shop?data={holder.data}")), expected)

    def test_more_connections_than_descriptors_leave_the_store_its_files(self):
        server = QmeshProcess("--segment-bytes=64KiB")
        server.command = ["sh", "-c", 'ulimit -Sn 64 && ulimit -Hn 128 && exec "$@"', "sh", *server.command]
        channel = connect_as_told(self.enterContext(server)).channel()
        self.assertEqual(psutil.Process(server.pid).rlimit(psutil.RLIMIT_NOFILE), (128, 128))
        channel.queue_declare("jobs", durable=True)
        channel.confirm_delivery()
        for _ in range(128):
            self.enterContext(socket.create_connection((LOOPBACK, server.port_of["rocketmq"])))
        server.wait_for_log("ulimit -n")
        for _ in range(5):
            channel.basic_publish("", "jobs", bytes(50_000), pika.BasicProperties(delivery_mode=2))
        self.assertEqual(channel.queue_declare("jobs", passive=True).method.message_count, 5)

    def test_a_failed_sync_ends_the_process_and_confirms_nothing(self):
        failing = """
            import os, sys
            real_sync = os.fdatasync
            def sync(descriptor):
                if os.path.exists("break the disk"):
                    raise OSError(5, "Input/output error")
                real_sync(descriptor)
            os.fdatasync = sync
            from qmesh.cli import main
            main()
        """
        server = self.enterContext(
            ServerProcess([sys.executable, "-c", textwrap.dedent(failing), "serve", *FREE_PORTS])
        )
        channel = connect_as_told(server).channel()
        channel.queue_declare("jobs", durable=True)
        channel.confirm_delivery()
        (server.folder / "break the disk").touch()
        persistent = pika.BasicProperties(delivery_mode=2)
        self.assertRaises(pika.exceptions.AMQPError, channel.basic_publish, "", "jobs", b"doomed", persistent)
        self.assertEqual(server.wait(), 1, server.log)
        self.assertIn("Input/output error", server.log)

    def test_a_deleted_data_folder_ends_the_process_and_fails_qmesh_status(self):
        server = self.enterContext(QmeshProcess())
        status = [SCRIPTS / "qmesh", "status", "--url", server.http_url]
        shutil.rmtree(server.data)
        self.assertEqual(server.wait(), 1, server.log)
        self.assertIn("is gone: put the data folder back", server.log)
        self.assertNotEqual(subprocess.run(status, capture_output=True).returncode, 0)


class EmbeddingTests(TestCase):
    def run_script(self, script):
        return run(sys.executable, "-c", textwrap.dedent(script), cwd=self.make_folder()).splitlines()

    def test_a_broker_loads_no_global_reactor_and_no_protocol_that_is_off(self):
        loaded = self.run_script("""
            import sys
            from qmesh import BrokerInstance, BrokerOptions
            with BrokerInstance(BrokerOptions(amqp=0)):
                print(*sys.modules, sep="\\n")
        """)
        self.assertIn("qmesh.broker.broker", loaded)
        for unwanted in ("twisted.internet.reactor", "qmesh.protocols.rocketmq.server.server", "qmesh.nameserver"):
            self.assertNotIn(unwanted, loaded)

    def test_a_forked_child_is_refused_its_parents_vm_brokers(self):
        parent, *refusals = self.run_script("""
            import os
            from qmesh.net import ConnectError, hold_vm
            urls = ["vm://files", "vm://memory?data=memory"]
            print(os.getpid(), flush=True)
            with hold_vm(urls[0]), hold_vm(urls[1]):
                if os.fork():
                    os.wait()
                else:
                    for url in urls:
                        try:
                            hold_vm(url)
                        except ConnectError as refusal:
                            print(refusal)
        """)
        self.assertEqual(len(refusals), 2)
        for refusal in refusals:
            self.assertRegex(refusal, f"process {parent}.*qmesh serve")

    def test_a_forked_child_holds_neither_the_lock_nor_the_port(self):
        port = free_port()
        script = f"""
            import os, time
            from qmesh import VmBroker
            VmBroker("vm://shop", amqp={port}).start()
            if not os.fork():
                print("child", os.getpid(), flush=True)
                time.sleep(300)
            os._exit(0)
        """
        parent = self.enterContext(ServerProcess([sys.executable, "-c", textwrap.dedent(script)]))
        self.assertEqual(parent.wait(), 0, parent.log)
        child = wait_until(lambda: re.search(r"child ([0-9]+)\n", parent.log), "the child")
        self.addCleanup(os.kill, int(child[1]), signal.SIGKILL)
        self.assertFalse(is_listening(port))
        hold_vm(f"vm://shop?data={parent.folder}/qmesh-data/vm/shop").release()
