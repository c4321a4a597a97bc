"""Random messages in the neutral form, holding only what every version of AMQP can carry."""

from datetime import UTC, datetime

from qmesh.broker import NeutralMessage


def _text(rng):
    return "".join(rng.choices("abcé😀 ._-", k=rng.randint(1, 20)))


def _moment(rng):
    return datetime.fromtimestamp(rng.randrange(1, 2**32), UTC)


def _value(rng, depth):
    simple = [
        None,
        True,
        rng.randrange(-(2**63), 2**63),
        rng.random(),
        _text(rng),
        b"\xff" + rng.randbytes(9),
        _moment(rng),
    ]
    if depth and rng.random() < 0.3:
        return rng.choice([_table(rng, depth - 1), [_value(rng, depth - 1) for _ in range(rng.randrange(4))]])
    return rng.choice(simple)


def _table(rng, depth):
    return {rng.choice(["", "x-"]) + _text(rng): _value(rng, depth) for _ in range(rng.randrange(5))}


def random_neutral(rng):
    optional = {name: _text(rng) for name in ("exchange", "routing_key", "message_id", "correlation_id", "reply_to")}
    optional |= {name: _text(rng) for name in ("type", "user_id", "app_id")}
    optional |= {"content_type": "text/plain", "content_encoding": "gzip", "timestamp": _moment(rng)}
    optional |= {"priority": rng.randrange(10), "ttl_ms": rng.randrange(1, 2**31), "headers": _table(rng, 3)}
    return NeutralMessage(
        body=rng.randbytes(rng.randint(1, 400)),
        persistent=rng.random() < 0.5,
        **{name: value for name, value in optional.items() if rng.random() < 0.7},
    )
