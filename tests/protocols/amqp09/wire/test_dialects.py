from random import Random

import pika.spec

from qmesh.protocols.amqp09.wire import methods as m
from qmesh.protocols.amqp09.wire.dialects import AMQP_0_8, AMQP_0_9, AMQP_0_9_1, DIALECTS
from qmesh.protocols.amqp09.wire.errors import AmqpError, ReplyCode
from qmesh.testing import TestCase
from tests.protocols.amqp09.wire import samples


class DialectTests(TestCase):
    def test_round_trip(self):
        random = Random(1)
        for dialect in DIALECTS:
            for method_type in list(dialect.ids) * 5:
                method = method_type(**samples.field_values(random, method_type))
                self.assertEqual(dialect.decode(dialect.encode(method)), method)

    def test_numbers_names_and_layouts_agree_with_pika(self):
        random = Random(2)
        for method_type, (class_id, method_id) in AMQP_0_9_1.ids.items():
            if method_type in (m.ExchangeBound, m.ExchangeBoundOk):
                continue
            values = samples.field_values(random, method_type)
            values |= {name: {"k": "v"} for name, value in values.items() if isinstance(value, dict)}
            theirs = pika.spec.methods[class_id << 16 | method_id]()
            theirs.decode(AMQP_0_9_1.encode(method_type(**values))[4:])
            self.assertEqual(theirs.NAME.replace(".", ""), method_type.__name__)
            for name, value in values.items():
                their_value = getattr(theirs, {"global_": "global_qos"}.get(name, name))
                if isinstance(value, bytes) and isinstance(their_value, str):
                    their_value = their_value.encode()
                self.assertEqual(their_value, value, f"{theirs.NAME} {name}")

    def test_0_8_differences(self):
        self.assertEqual(AMQP_0_8.encode(m.ConnectionCloseOk()), b"\0\x0a\0\x3d")
        self.assertEqual(AMQP_0_8.encode(m.ChannelOpenOk()), b"\0\x14\0\x0b")
        self.assertEqual(AMQP_0_9.encode(m.ChannelOpenOk()), b"\0\x14\0\x0b\0\0\0\0")
        self.assertRaises(ValueError, AMQP_0_8.encode, m.QueueUnbind())

    def test_0_8_consume_is_read_with_or_without_arguments(self):
        consume = m.BasicConsume(queue="q")
        with_table = AMQP_0_9_1.encode(consume)
        self.assertEqual(AMQP_0_8.encode(consume), with_table[:-4])
        self.assertEqual(AMQP_0_8.decode(with_table), consume)
        self.assertEqual(AMQP_0_8.decode(with_table[:-4]), consume)

    def test_each_dialect_numbers_recover_its_own_way(self):
        numbers = [(dialect.ids[m.BasicRecover][1], dialect.ids[m.BasicRecoverOk][1]) for dialect in DIALECTS]
        self.assertEqual(numbers, [(110, 111), (102, 101), (100, 101)])

    def test_bad_methods(self):
        declare = AMQP_0_9_1.encode(m.QueueDeclare(queue="q"))
        cases = {declare[:cut]: ReplyCode.SYNTAX_ERROR for cut in range(len(declare))}
        cases[declare + b"\0"] = cases[declare.replace(b"q", b"\xff")] = ReplyCode.SYNTAX_ERROR
        cases[b"\0\x46\0\x0a"] = ReplyCode.NOT_IMPLEMENTED
        for payload, code in cases.items():
            self.assertEqual(self.assertRaises(AmqpError, AMQP_0_9_1.decode, payload).code, code)
