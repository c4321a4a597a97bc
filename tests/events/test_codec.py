import dataclasses
import enum
import json
import pickle
import uuid
from datetime import UTC, datetime
from decimal import Decimal
from typing import ClassVar

import attrs
import msgspec
import pydantic
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from qmesh.events import Event, InvalidEvent, UndecodableEvent, codec
from qmesh.events.event import type_name
from qmesh.testing import TestCase


class Kind(enum.Enum):
    LIKE = "like"
    POKE = 2


@dataclasses.dataclass
class Line:
    price: Decimal


@attrs.frozen
class Ordered:
    event_type: ClassVar[str] = "shop.ordered"
    actor: int = attrs.field(validator=attrs.validators.gt(0))
    lines: tuple[Line, ...] = ()


def encode(published):
    return codec.encode(codec.as_event(published))


class Voucher(msgspec.Struct, rename="camel"):
    order_id: uuid.UUID
    share: float = 1.0
    note: str | msgspec.UnsetType = msgspec.UNSET

    @property
    def event_key(self):
        return self.order_id


class Refund(pydantic.BaseModel):
    event_type: ClassVar[str] = "shop.refund"
    total: Decimal = pydantic.Field(gt=0, alias="sum")
    receipt: pydantic.HttpUrl | None = None
    share: float | None = None
    tokens: list[pydantic.SecretStr] = []


@dataclasses.dataclass
class Batch:
    refunds: list[Refund]


class EventClassTests(TestCase):
    def test_structs_and_models_come_back_typed(self):
        refund = Refund(sum="1.10", receipt="https://example.org/1")
        for published in Voucher(uuid.UUID(int=1)), refund, Batch([refund]):
            self.assertEqual(codec.decode(encode(published), type(published)).data, published)
        self.assertEqual(json.loads(encode(refund))["type"], "shop.refund")
        self.assertEqual(codec.decode(encode(Event("x", data={"of": refund}))).data["of"]["total"], "1.10")

    def test_a_model_validates_what_it_reads(self):
        body = encode(Event("shop.refund", data={"sum": -1}))
        self.assertIn("greater than 0", str(self.assertRaises(UndecodableEvent, codec.decode, body, Refund)))

    def test_what_would_not_arrive_is_refused(self):
        for published, text in [
            (Refund(sum=1, tokens=["abc"]), "data['tokens'][0] is a secret"),
            (Refund(sum=1, share=float("nan")), "data['share'] is nan"),
            (Refund.model_construct(sum=Decimal(-1)), "greater than 0"),
            (Voucher(uuid.UUID(int=1), float("inf")), "data.share is inf"),
            (Voucher("not an id"), "could not read this Voucher back"),
            (Event("x", headers={"a": 1}), "values are strings"),
            (Event("x", headers={"a": "\udc80"}), "headers['a']"),
        ]:
            self.assertIn(text, str(self.assertRaises(InvalidEvent, encode, published)))

    def test_keys(self):
        self.assertEqual(codec.key_of(encode(Voucher(uuid.UUID(int=1)))), str(uuid.UUID(int=1)))
        self.assertEqual([codec.key_of(body) for body in (encode(Event("x")), b"\xff", b'{"key": 1}')], [None] * 3)
        for key in 1.5, "x" * 256, "\udc80", ("a",):
            self.assertRaises(InvalidEvent, Event, "x", key=key)


class TypeNameTests(TestCase):
    def test_names(self):
        @attrs.frozen
        class Reordered(Ordered):
            pass

        names = [type_name(each) for each in ("post.liked", Kind.LIKE, Kind.POKE, Line, Ordered, Reordered)]
        self.assertEqual(names, ["post.liked", "like", "POKE", "Line", "shop.ordered", "Reordered"])

    def test_refused(self):
        for bad in "", "*", "a || b", "a b", "a@b", "like\n", "x" * 201, 7, None, dict, Kind, Event:
            self.assertRaises(InvalidEvent, type_name, bad)


class EncodeTests(TestCase):
    def assert_refused(self, published, text):
        self.assertIn(text, str(self.assertRaises(InvalidEvent, encode, published)))

    def test_any_json_reader_can_read_an_event(self):
        event = Event(Kind.LIKE, 1, 2, {"post": 7}, id="a", time=datetime(2030, 1, 2, 3, 4, 5, tzinfo=UTC))
        expected = {"type": "like", "id": "a", "time": "2030-01-02T03:04:05Z", "actor": 1, "owner": 2}
        self.assertEqual(json.loads(encode(event)), expected | {"data": {"post": 7}})

    def test_own_class_travels_as_data_and_comes_back_typed(self):
        order = Ordered(3, (Line(Decimal("1.10")),))
        plain = codec.decode(encode(order), "shop.ordered")
        self.assertEqual((plain.actor, plain.data), (3, {"actor": 3, "lines": [{"price": "1.10"}]}))
        self.assertEqual(codec.decode(encode(order), Ordered).data, order)

    def test_free_form_data_turns_common_types_into_strings(self):
        data = {1: uuid.UUID(int=0), "at": datetime(2030, 1, 2, tzinfo=UTC)}
        expected = {"1": str(uuid.UUID(int=0)), "at": "2030-01-02T00:00:00Z"}
        self.assertEqual(codec.decode(encode(Event("like", data=data))).data, expected)

    def test_refusal_names_the_field(self):
        self.assert_refused(
            Event("like", data={"post": [1, {"by": object()}]}), "data['post'][1]['by'], of type object"
        )
        self.assert_refused(Event("like", actor=print), "actor, of type")
        self.assert_refused(Event("like", data={"score": float("nan")}), "data['score'] is nan")
        self.assert_refused(Event("like", data={"text": "\ud800"}), "data['text']")
        self.assert_refused(Event("like", data={(1, 2): 3}), "the key (1, 2) in data")
        self.assert_refused(Event("like", time=datetime(2030, 1, 2)), "time zone")
        self.assert_refused(Event("like", id=7), "id is of type int")
        self.assert_refused(Ordered(1, (Line(object()),)), "data.lines[0].price")

    def test_value_that_would_not_come_back_is_refused(self):
        @attrs.frozen
        class Secretive:
            _token: str = ""

        self.assert_refused(Line([]), "$.price")
        self.assert_refused(Secretive("x"), "data._token is private")

    def test_bounds(self):
        loop = []
        loop.append(loop)
        self.assert_refused(Event("like", data=loop), "contains itself")
        self.assert_refused(Event("like", data="x" * codec.EVENT_BYTES_MAX), "the limit is 1,048,576")

    def test_only_events_can_be_published(self):
        for bad in "like", {"type": "like"}, Ordered:
            self.assert_refused(bad, "pass an Event")

    def test_json_values_survive(self):
        text = st.text('a \\"\x00\né€😀')
        scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
        values = st.recursive(scalars | text, lambda inner: st.lists(inner) | st.dictionaries(text, inner))

        @settings(
            derandomize=True, max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck)
        )
        @given(values)
        def check(value):
            event = Event("like", value, value, value)
            self.assertEqual(codec.decode(encode(event)), event)

        check()


class DecodeTests(TestCase):
    def test_handler_gets_its_own_enum_member(self):
        self.assertIs(codec.decode(encode(Event("POKE")), Kind.POKE).type, Kind.POKE)

    def test_fields_from_a_newer_release_are_ignored(self):
        body = encode(Event("shop.ordered", data={"actor": 1, "coupon": "new"}))
        self.assertEqual(codec.decode(body, Ordered).data, Ordered(1))

    def test_undecodable(self):
        for body in b"", b"[]", b'{"type": "like"}', pickle.dumps(Event("like")), b'{"data": ' + b"[" * 100_000:
            self.assertRaises(UndecodableEvent, codec.decode, body)
        self.assertRaises(UndecodableEvent, codec.decode, encode(Event("shop.ordered", data={"actor": 0})), Ordered)
