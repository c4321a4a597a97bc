"""What a fuzz target is, and the bounds within which it must deal with any input."""

import random
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

INPUT_BYTES_MAX = 8192
INPUT_CPU_SECONDS_MAX = 2


class Parser(NamedTuple):
    parse: Callable[[bytes], object]
    refusals: type[Exception] | tuple[type[Exception], ...]
    """All that it may raise."""
    samples: Callable[[random.Random], Iterable[bytes]]
    """Sound inputs to start from."""


class TooSlow(BaseException):
    """No `Exception`, so that a parser can't take it for bad input."""


class Target:
    """Related parsers as one function of bytes, whose first byte picks among them."""

    def __init__(self, *parsers):
        self.parsers = parsers

    def __call__(self, data):
        if data:
            parser = self.parsers[data[0] % len(self.parsers)]
            with suppress(parser.refusals):
                parser.parse(data[1:])

    def corpus(self):
        chance = random.Random(0)
        return [bytes([index]) + sample for index, each in enumerate(self.parsers) for sample in each.samples(chance)]


def run_in_time(target, data, seconds=INPUT_CPU_SECONDS_MAX):
    """The limit counts only the time that this process computes, so a busy machine doesn't trip it."""
    signal.signal(signal.SIGVTALRM, _give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        target(data)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _give_up(*_):
    raise TooSlow


def stream_parser(decode, refusals, samples):
    """A parser whose input must mean the same however it is cut into reads. The first byte chooses the cuts.

    `decode` takes a list of reads, and yields what they hold.
    """

    def outcome(reads):
        found = []
        try:
            for each in decode(reads):
                found.append(repr(each))  # as text, since NaN differs from itself
        except refusals as refusal:
            return [*found, "refused"], refusal
        return found, None

    def parse(data):
        whole, refusal = outcome([data[1:]])
        in_pieces, _ = outcome(_cut(data[1:], int.from_bytes(data[:1])))
        assert whole == in_pieces, f"read whole it is {whole}, but in pieces {in_pieces}"
        if refusal:
            raise refusal

    return Parser(parse, refusals, lambda chance: [chance.randbytes(1) + sample for sample in samples(chance)])


def _cut(data, seed):
    chance, reads, at = random.Random(seed), [], 0
    while at < len(data):
        size = chance.randint(1, 1 + seed + len(data) // 16)
        reads.append(data[at : at + size])
        at += size
    return reads


def commands_in(reads, decode):
    """Drive a wire decoder as a pipeline does, and yield its commands, also those before a fault.

    `decode(data, commands)` returns how many bytes it used, and how many it needs to get further.
    """
    unread, needed = b"", 0
    for data in reads:
        unread += data
        if len(unread) >= needed:
            commands = []
            try:
                used, needed = decode(unread, commands)
            finally:
                yield from commands
            unread = unread[used:]


def text_parser(parse, refusals, samples, errors="replace"):
    """A parser of text. What comes from a command line or the environment needs `errors="surrogateescape"`."""
    return Parser(lambda data: parse(data.decode(errors=errors)), refusals, lambda _: map(str.encode, samples))
