"""Refusals that are particular to topics and consumer groups. RocketMQ's protocols have a status code for each."""

from qmesh.broker.errors import BrokerError, LimitError, NotFoundError, PreconditionFailedError


class IllegalMessageError(PreconditionFailedError):
    """A message that is too large, or whose delay or properties can't be honoured."""


class TopicClosedError(PreconditionFailedError):
    """The topic's settings forbid sends, whoever the user is."""


class FilterError(PreconditionFailedError):
    """A tag or SQL92 expression that can't be used."""


class MessageNotFoundError(NotFoundError):
    pass


class GroupNotFoundError(NotFoundError):
    """The consumer group doesn't exist, and can't be made."""


class SubscriptionNotFoundError(NotFoundError):
    """No member has told the group's filter for the topic yet."""


class StaleSubscriptionError(BrokerError):
    """The member's filter is not the one in force for its group."""


class InvalidHandleError(PreconditionFailedError):
    def __init__(self) -> None:
        super().__init__(
            "the receipt handle is not valid: its message has been acknowledged, has a newer handle, or is visible "
            "again because its time ran out"
        )


class TransactionNotOpenError(BrokerError):
    pass


class BusyError(LimitError):
    """A limit on something short-lived, such as queue locks, so the same request may succeed later."""
