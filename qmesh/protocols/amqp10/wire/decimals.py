"""IEEE 754 decimals in the binary integer encoding: sign | biased exponent | coefficient."""

from decimal import Decimal

_FORMATS = {4: (8, 101, 7), 8: (10, 398, 16), 16: (14, 6176, 34)}  # bytes -> exponent bits, bias, digits
_INFINITY, _NAN = 0b11110, 0b11111


def decode_decimal(data: bytes) -> Decimal:
    exponent_bits, bias, digits_max = _FORMATS[len(data)]
    sign_at = 8 * len(data) - 1
    is_negative, bits = divmod(int.from_bytes(data), 1 << sign_at)
    sign = "-" * is_negative
    if bits >> sign_at - 5 >= _INFINITY:
        return Decimal("NaN" if bits >> sign_at - 5 == _NAN else f"{sign}Infinity")
    if bits >> sign_at - 2 == 0b11:  # a long coefficient, whose leading 100 is implied
        width = sign_at - 2 - exponent_bits
        exponent, coefficient = divmod(bits % (1 << sign_at - 2), 1 << width)
        coefficient |= 0b100 << width
    else:
        exponent, coefficient = divmod(bits, 1 << sign_at - exponent_bits)
    return Decimal(f"{sign}{coefficient if coefficient < 10**digits_max else 0}E{exponent - bias}")


def encode_decimal128(value: Decimal) -> bytes:
    exponent_bits, bias, digits_max = _FORMATS[16]
    sign, digits, exponent = value.as_tuple()
    if not isinstance(exponent, int):
        bits = (_NAN if value.is_nan() else _INFINITY) << 122
    elif len(digits) <= digits_max and 0 <= exponent + bias < 3 << exponent_bits - 2:
        bits = exponent + bias << 127 - exponent_bits | int("".join(map(str, digits)))
    else:
        raise ValueError(f"a decimal128 cannot hold {value}")
    return (sign << 127 | bits).to_bytes(16)
