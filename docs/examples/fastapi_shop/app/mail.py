"""Stands in for a mail service."""


class UnknownAddress(Exception):
    pass


async def send(to: str, text: str, idempotency_key: str) -> None:
    print(f"To {to}: {text} ({idempotency_key})")
