"""Salted password hashes, kept as `SCHEME$SALT$DIGEST`. Working one out takes tens of milliseconds, on purpose."""

import base64
import hashlib
import hmac
import secrets

from qmesh.broker.errors import PreconditionFailedError

PASSWORD_BYTES_MAX = 1024
_SCRYPT = "scrypt"
_COST = 14
"""The binary logarithm of scrypt's N, at which a hash takes 16 MiB."""
_RABBITMQ_SALT_BYTES = 4
_RABBITMQ_ALGORITHMS = {f"rabbit_password_hashing_{name}": name for name in ("md5", "sha256", "sha512")}

DECOY = f"{_SCRYPT}-{_COST}$00$00"
"""Matches nothing, and takes as long to say so as a real one."""


def check_password(password: bytes) -> None:
    if not 0 < len(password) <= PASSWORD_BYTES_MAX or b"\0" in password:
        raise PreconditionFailedError(f"a password is 1 to {PASSWORD_BYTES_MAX} bytes, none of them zero")


def hash_password(password: bytes, cost: int = _COST) -> str:
    scheme, salt = f"{_SCRYPT}-{cost}", secrets.token_bytes(16)
    return f"{scheme}${salt.hex()}${_digest(scheme, salt, password).hex()}"


def verify(password: bytes, hashed: str) -> str | None:
    """None if the password is wrong. Otherwise the hash to keep, which is a stronger one than RabbitMQ's."""
    scheme, salt, digest = hashed.split("$")
    kept = hashed if scheme.startswith(_SCRYPT) else hash_password(password)
    return kept if hmac.compare_digest(_digest(scheme, bytes.fromhex(salt), password).hex(), digest) else None


def from_rabbitmq(password_hash: str, algorithm: str = "rabbit_password_hashing_sha256") -> str:
    """Take over a hash from a definitions file, which is base64 of a salt and the digest of salt and password."""
    if (scheme := _RABBITMQ_ALGORITHMS.get(algorithm)) is None:
        raise PreconditionFailedError(f"hashing_algorithm must be one of {', '.join(_RABBITMQ_ALGORITHMS)}")
    try:
        both = base64.b64decode(password_hash, validate=True)
    except ValueError:
        both = b""
    if len(both) != _RABBITMQ_SALT_BYTES + hashlib.new(scheme).digest_size:
        raise PreconditionFailedError(f"password_hash is not one of RabbitMQ's {scheme} hashes: give a password")
    return f"{scheme}${both[:_RABBITMQ_SALT_BYTES].hex()}${both[_RABBITMQ_SALT_BYTES:].hex()}"


def _digest(scheme: str, salt: bytes, password: bytes) -> bytes:
    name, _, cost = scheme.partition("-")
    if name == _SCRYPT:
        return hashlib.scrypt(password, salt=salt, n=2 ** int(cost), r=8, p=2, dklen=32)
    return hashlib.new(name, salt + password).digest()
