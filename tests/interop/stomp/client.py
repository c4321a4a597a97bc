"""stomp.py, with its callbacks turned into calls that wait."""

import itertools
import queue

import stomp
from stomp.adapter.ws import WSStompConnection

from tests.support.processes import LOOPBACK, PATIENCE

CONNECTIONS = {"1.0": stomp.Connection10, "1.1": stomp.Connection11, "1.2": stomp.Connection12}


class Client(stomp.ConnectionListener):
    def __init__(self, port, version="1.2", websocket=False, login=("guest", "guest"), **options):
        address = [(LOOPBACK, port)]
        options |= {"auto_decode": False, "try_loopback_connect": False, "reconnect_attempts_max": 1}
        if version != "1.0":
            options.setdefault("vhost", "/")
        if websocket:
            self.stomp = WSStompConnection(address, ws_path="/ws", **options)
        else:
            self.stomp = CONNECTIONS[version](address, **options)
        self.messages, self.errors, self._receipts = queue.Queue(), queue.Queue(), queue.Queue()
        self._says_goodbye = not websocket  # there, RabbitMQ closes without sending the receipt
        self._numbers = itertools.count()
        self.stomp.set_listener("test", self)
        self.stomp.connect(*login, wait=True)
        self.connected = self._receipts.get(timeout=PATIENCE).headers

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure is None and self._says_goodbye:
            self.confirmed(self.stomp.disconnect)
        else:
            self.stomp.transport.disconnect_socket()

    def on_connected(self, frame):
        self._receipts.put(frame)

    def on_message(self, frame):
        self.messages.put(frame)

    def on_error(self, frame):
        self._says_goodbye = False
        self.errors.put(frame)
        self._receipts.put(frame)

    def on_receipt(self, frame):
        self._receipts.put(frame)

    def confirmed(self, call, *args, **headers):
        """Send a frame, and wait for its receipt."""
        receipt = f"r{next(self._numbers)}"
        call(*args, receipt=receipt, **headers)
        answer = self._receipts.get(timeout=PATIENCE)
        assert (answer.cmd, answer.headers.get("receipt-id")) == ("RECEIPT", receipt), answer

    def send(self, destination, *bodies, **headers):
        for body in bodies:
            self.confirmed(self.stomp.send, destination, body, **headers)

    def subscribe(self, destination, id="s", **headers):
        self.confirmed(self.stomp.subscribe, destination, id, **headers)

    def take(self, count):
        return [self.messages.get(timeout=PATIENCE) for _ in range(count)]

    def bodies(self, count):
        return [frame.body for frame in self.take(count)]

    def drain(self, destination):
        """The bodies in a queue, found by sending one more behind them."""
        self.send(destination, b"end")
        self.subscribe(destination, "drain")
        return list(iter(lambda: self.take(1)[0].body, b"end"))

    def error(self):
        return self.errors.get(timeout=PATIENCE)
