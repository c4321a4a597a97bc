"""Every target, on its samples and on the same few thousand mutations of them each time."""

import random

from qmesh.testing import TestCase
from tests.fuzz.harness import Parser, Target, TooSlow, run_in_time, stream_parser
from tests.fuzz.targets import TARGETS, load

MUTATIONS = dict.fromkeys(TARGETS, 1500) | {"conversion": 500, "store": 40, "http": 200, "grpc": 300, "stomp": 400}


def mutated(chance, corpus):
    data = bytearray(chance.choice(corpus))
    for _ in range(chance.randint(1, 3)):
        at, other = chance.randint(1, len(data)), chance.choice(corpus)
        spliced = other[chance.randrange(len(other)) :][:16]
        new = chance.choice([b"", b"\0", b"\xff", b"\xff" * 4, chance.randbytes(1), spliced])
        data[at : at + chance.choice([len(new), len(new), 0, 1, len(data)])] = new
    return bytes(data)


def fuzz(target, count):
    chance, corpus = random.Random(0), target.corpus()
    for data in [*corpus, *(mutated(chance, corpus) for _ in range(count))]:
        try:
            target(data)
        except Exception as error:
            error.add_note(f"the input was {data!r}")
            raise


def accepts(parser, data):
    try:
        parser.parse(data)
    except parser.refusals:
        return False
    return True


class TargetTests(TestCase):
    def test_parsers_raise_only_their_refusals(self):
        for name, count in MUTATIONS.items():
            fuzz(load(name), count)

    def test_every_parser_starts_from_input_that_it_accepts(self):
        for name in TARGETS:
            for index, parser in enumerate(load(name).parsers):
                self.assertTrue(any(accepts(parser, each) for each in parser.samples(random.Random(0))), (name, index))


class HarnessTests(TestCase):
    def test_an_unchecked_length_is_found(self):
        careless = Parser(lambda data: data[data[0]], ValueError, lambda _: [b"\x02ab"])
        self.assertRaises(IndexError, fuzz, Target(careless), 100)

    def test_a_decoder_that_depends_on_how_input_is_cut_is_found(self):
        careless = stream_parser(lambda reads: reads, ValueError, lambda _: [bytes(300)])
        self.assertRaises(AssertionError, fuzz, Target(careless), 100)

    def test_an_endless_loop_is_ended(self):
        def spin(_):
            while True:
                pass

        self.assertRaises(TooSlow, run_in_time, spin, b"", seconds=0.01)
