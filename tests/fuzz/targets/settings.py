"""What people write: the value of each setting, the config file, addresses and clients' URLs."""

import tempfile

from qmesh.client.amqp.url import Target as AmqpUrl
from qmesh.client.errors import ClientError
from qmesh.client.rocketmq.url import Cluster
from qmesh.net import Address, AddressError
from qmesh.plugin import Role
from qmesh.plugin.errors import OptionError
from qmesh.service.options import SETTINGS
from qmesh.service.sources import server_options
from tests.fuzz.harness import Parser, Target, text_parser

ADDRESSES = ["5672", "h:1", "[::1]:2", "vm:a", "tls://u@[::1]:3/a%20b?ca=x", "tcp:1:interface=127.0.0.1"]
VALUES = [*ADDRESSES, "64 MiB", "1.5h", "1s 5m, 2d", "off", "h:1;h:2", "0-9-1,1.0@5672", "~/data"]
USERS = '{a = {password = "p", secret_key = "12345678", tags = ["t"], read = "a{2}", permissions.v = {write = ".*"}}}'
AMQP_URLS = ["amqp://u:p%2F@h:1,[::1]/%2F", "amqps://h/v?ca=a&cert=b&key=c", "vm://a/amqp?data=memory"]
ROCKETMQ_URLS = [
    "rocketmqs://k:s%3F@h:1,[::1]:2;h/?ca=a&check_hostname=false",
    "rocketmq://?lookup=http://[::1]/a",
    "vm://a?data=memory",
]


def read_value(text):
    """The first character picks the setting."""
    setting = list(SETTINGS.values())[ord(text[:1] or "\0") % len(SETTINGS)]
    setting.parse(text[1:], setting.flag)


def read_config(content):
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        server_options(Role.ALL_IN_ONE, {}, {}, file.name)


def sample_configs(chance):
    for name, setting in SETTINGS.items():
        yield f'\ufeff{name} = "{setting.shown_default}"\r\n'.encode()
        yield f"{name} = {chance.choice(['1', '1.5', 'true', '[1, [2]]', '{a = {b = 1}}', '2030-01-01'])}".encode()
    yield f"users = {USERS}".encode()
    yield from (b"a = " + b"[" * 2000, b"workers = " + b"9" * 5000)


def read_address(text):
    address = Address.parse(text)
    return str(address), address.is_loopback


TARGET = Target(
    text_parser(
        read_value,
        OptionError,
        [chr(index) + value for index in range(len(SETTINGS)) for value in VALUES[index % 3 :: 3]],
        "surrogateescape",
    ),
    text_parser(lambda text: SETTINGS["users"].parse(text, "users"), OptionError, [USERS], "surrogateescape"),
    Parser(read_config, OptionError, sample_configs),
    text_parser(read_address, AddressError, ADDRESSES, "surrogateescape"),
    text_parser(AmqpUrl.parse, ClientError, AMQP_URLS, "surrogateescape"),
    text_parser(Cluster.parse, ClientError, ROCKETMQ_URLS, "surrogateescape"),
    text_parser(Cluster().broker_address, ClientError, ["h:1", "::1:2"]),
)
