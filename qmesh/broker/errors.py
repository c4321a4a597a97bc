"""Why the core refuses a request. The text names the cause, and each protocol maps the class to its own code."""


class BrokerError(Exception):
    """A refusal. Nothing was changed."""


class NotFoundError(BrokerError):
    pass


class AccessRefusedError(BrokerError):
    pass


class ResourceLockedError(BrokerError):
    """The queue is exclusive to another connection."""


class PreconditionFailedError(BrokerError):
    """An invalid argument, or a declaration that differs from what exists."""


class ImpersonationError(PreconditionFailedError):
    """A message names another user as its sender."""


class LockOutError(PreconditionFailedError):
    """A change to users would leave no administrator who can log in."""


class NotSupportedError(PreconditionFailedError):
    """A queue of this type can't do that."""


class UnknownExchangeTypeError(BrokerError):
    pass


class LimitError(BrokerError):
    """One of the bounds in `BrokerSettings`, or the room on the disk."""


class QuotaError(LimitError):
    """One of the limits that an administrator has set on a user or a virtual host."""


class BlockedError(BrokerError):
    """The broker takes no messages for now. See `ResourceAlarm`."""


class UnconvertibleError(BrokerError):
    """A message holds something that the wanted format can't carry."""
