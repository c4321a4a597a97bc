"""The few client moves that `amqp_load` lacks."""

import socket
import struct
import sys
import uuid

from benchmarks.amqp_load import STALL_SECONDS
from benchmarks.servers import GUEST_LOGIN
from qmesh.protocols.rocketmq.wire.bodies import Heartbeat, ProducerData
from qmesh.protocols.rocketmq.wire.codes import Request
from qmesh.protocols.rocketmq.wire.fastjson import encode_body
from qmesh.protocols.rocketmq.wire.frames import Command, decode_commands, encode_command
from tests.support.processes import LOOPBACK


def dial(port):
    return socket.create_connection((LOOPBACK, port), STALL_SECONDS)


def reset(sock):
    """Vanish, as a killed client does."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


def http_request(verb, path, body="{}"):
    head = f"{verb} {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: {GUEST_LOGIN['Authorization']}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


def rocketmq_request(code, body=b"", **fields):
    return encode_command(Command(code, {name: str(value) for name, value in fields.items()}, body))


def rocketmq_send(topic, body):
    return rocketmq_request(Request.SEND_MESSAGE_V2, body, a="stress", b=topic, c="TBW102", d=1, e=0, f=0, g=0, h=0)


class RocketMQClient:
    def __init__(self, port):
        self.socket = dial(port)
        self._id = uuid.uuid4().hex
        self._unparsed = b""

    def call(self, request):
        self.socket.sendall(request)
        commands = []
        while not (response := next((command for command in commands if command.is_response), None)):
            self._unparsed += self.socket.recv(1 << 16) or sys.exit("the broker closed the connection")
            self._unparsed = self._unparsed[decode_commands(self._unparsed, commands)[0] :]
        if response.code:
            sys.exit(f"the broker refused: {response.remark}")
        return response

    def introduce(self, *consumers):
        heartbeat = Heartbeat(self._id, [ProducerData("stress")], list(consumers))
        self.call(rocketmq_request(Request.HEART_BEAT, encode_body(heartbeat)))
        return self
