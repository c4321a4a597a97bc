"""The table of targets. Each is the `TARGET` of the module with its name, which lists parsers, refusals and samples."""

import importlib

TARGETS = (
    "amqp09",
    "amqp010",
    "amqp10",
    "rocketmq",
    "grpc",
    "stomp",
    "conversion",
    "filters",
    "store",
    "settings",
    "messages",
    "http",
)


def load(name):
    """Imports late, so that atheris can instrument what a target uses."""
    return importlib.import_module(f"{__name__}.{name}").TARGET
