"""Retries and dead letters for the messages whose handler failed. Used on the loop.

A group that shares its queues gives the message back to the broker, which delivers a copy later through the group's
retry topic, so the queue moves on. An ordered or a broadcast consumer waits and tries again itself. In the end the
message goes to the group's dead-letter topic. It stays unfinished until the broker has its copy.
"""

import math
import traceback
from collections.abc import Callable

import attrs

from qmesh.client.errors import BrokerError, ClientError, ConfigurationError
from qmesh.client.rocketmq.brokers import Brokers
from qmesh.client.rocketmq.connections import ServerKind, read_response
from qmesh.client.rocketmq.consumer_config import ConsumerConfig
from qmesh.client.rocketmq.encoding import delay_level
from qmesh.client.rocketmq.inbox import Inbox
from qmesh.client.rocketmq.message import ERROR_PROPERTY, SYSTEM_PROPERTIES, ReceivedMessage
from qmesh.client.rocketmq.sends import STORED, send_request
from qmesh.client.tasks import Backoff, ThrottledLogger, log, sleep
from qmesh.handler_errors import Reject, Retry, check_delay
from qmesh.net import EventLoop
from qmesh.protocols.rocketmq.wire.bodies import MessageQueue
from qmesh.protocols.rocketmq.wire.codes import DELAY_LEVELS, Request, SysFlag
from qmesh.protocols.rocketmq.wire.properties import Property, encode_properties
from qmesh.protocols.rocketmq.wire.records import BatchEntry
from qmesh.topic_names import retry_topic

ERROR_LENGTH_MAX = 1000

_NO_LIMIT = 2**31 - 1
_DEAD_LETTER_LEVEL = -1
_BROKERS_CHOICE_LEVEL = 0
_FIRST_RETRY_LEVEL = 3
_STORED_REMARKS = ("FLUSH_DISK_TIMEOUT", "FLUSH_SLAVE_TIMEOUT", "SLAVE_NOT_AVAILABLE")
"""An Apache broker reports these as errors of a send-back, although it has stored the copy."""
_NOT_COPIED = SYSTEM_PROPERTIES - {
    Property.UNIQUE_KEY,
    Property.TAGS,
    Property.KEYS,
    Property.ORIGIN_MESSAGE_ID,
    Property.REPLY_TO_CLIENT,
}


@attrs.frozen
class RetryPolicy:
    """`delay` is seconds, or a function from the retries made so far to seconds. None means RocketMQ's schedule."""

    retries_max: int | None
    delay: float | Callable[[int], float] | None

    def __attrs_post_init__(self) -> None:
        if self.retries_max is not None and not (isinstance(self.retries_max, int) and self.retries_max >= 0):
            raise ConfigurationError(f"max_retries is 0 or more, or None for no limit, not {self.retries_max!r}")
        if self.delay is not None and not callable(self.delay):
            check_delay(self.delay, ConfigurationError)

    def gives_up(self, message: ReceivedMessage, error: BaseException) -> bool:
        return isinstance(error, Reject) or (self.retries_max is not None and message.retries >= self.retries_max)

    def delay_for(self, message: ReceivedMessage, error: BaseException) -> float | None:
        if isinstance(error, Retry) and error.delay is not None:
            return error.delay
        try:
            return check_delay(self.delay(message.retries), ValueError) if callable(self.delay) else self.delay
        except Exception:
            log.exception("retry_delay failed, so the default schedule is used")
            return None


class Redelivery:
    def __init__(self, loop: EventLoop, brokers: Brokers, inbox: Inbox, config: ConsumerConfig) -> None:
        self._loop = loop
        self._brokers = brokers
        self._inbox = inbox
        self._group = config.group
        self._is_local = config.ordered or config.broadcast
        self._throttled_log = ThrottledLogger(loop)

    async def retry(self, message: ReceivedMessage, delay: float | None, error: str) -> None:
        if not self._is_local:
            await self._send_back(message, delay, error, is_final=False)
            return
        self._inbox.suspend(message)
        await sleep(self._loop, DELAY_LEVELS[min(message.retries, len(DELAY_LEVELS) - 1)] if delay is None else delay)
        message.retries += 1
        self._inbox.resume(message)

    async def dead_letter(self, message: ReceivedMessage, error: str) -> None:
        await self._send_back(message, None, error, is_final=True)

    async def _send_back(self, message: ReceivedMessage, delay: float | None, error: str, is_final: bool) -> None:
        backoff = Backoff(0.1, 5.0)
        while True:
            try:
                await self._store_copy(message, delay, error, is_final)
            except ClientError as fault:
                self._throttled_log.warn(f"The group {self._group!r} can't give back a message that failed", fault)
                if not self._inbox.holds(message):
                    self._inbox.suspend(message)
                    return
                await sleep(self._loop, backoff.next())
            else:
                self._inbox.finish([message])
                self._inbox.wake(1)
                return

    async def _store_copy(self, message: ReceivedMessage, delay: float | None, error: str, is_final: bool) -> None:
        """Store the retry or dead letter on the broker, in one way or, if that is refused, in the other.

        A copy that we send can carry the error and an exact delay, but may be too large. A send-back has the broker
        make the copy and choose the delay, but the broker may no longer have the message, as after a restore.
        """
        first, second = self._send_copy, self._ask_for_copy
        if delay is None and not is_final:
            first, second = second, first
        try:
            await first(message, delay, error, is_final)
        except BrokerError:
            await second(message, delay, error, is_final)

    async def _ask_for_copy(self, message: ReceivedMessage, delay: float | None, error: str, is_final: bool) -> None:
        level = _BROKERS_CHOICE_LEVEL if delay is None else delay_level(delay)
        fields = {
            "group": self._group,
            "offset": message.record.position,
            "delayLevel": _DEAD_LETTER_LEVEL if is_final else level,
            "originMsgId": message.message_id,
            "originTopic": message.topic,
            "maxReconsumeTimes": _NO_LIMIT,
            "unitMode": "false",
        }
        try:
            await self._brokers.ask(message.queue.broker_name, Request.CONSUMER_SEND_MSG_BACK, fields)
        except BrokerError as refusal:
            if not str(refusal).endswith(_STORED_REMARKS):
                raise

    async def _send_copy(self, message: ReceivedMessage, delay: float | None, error: str, is_final: bool) -> None:
        record, broker = message.record, message.queue.broker_name
        properties = {name: value for name, value in record.properties.items() if name not in _NOT_COPIED}
        properties.setdefault(Property.ORIGIN_MESSAGE_ID, message.offset_id)
        properties |= {Property.RETRY_TOPIC: message.topic, ERROR_PROPERTY: error}
        if delay is None and not is_final:
            properties[Property.DELAY_LEVEL] = str(min(_FIRST_RETRY_LEVEL + message.retries, len(DELAY_LEVELS)))
        elif delay and await self._brokers.kind_of(broker) is ServerKind.APACHE_4:
            properties[Property.DELAY_LEVEL] = str(delay_level(delay))
        elif delay:
            properties[Property.TIMER_DELAY_MS] = str(math.ceil(delay * 1000))
        entry = BatchEntry(record.body, read_response(encode_properties, properties), record.flag)
        queue = MessageQueue(retry_topic(self._group), broker, 0)
        request = send_request(self._group, queue, entry, record.sys_flag & (SysFlag.COMPRESSED | SysFlag.CODEC_MASK))
        # A broker makes a dead letter of whatever is sent to a retry topic with more retries than its limit.
        request.fields |= {"j": str(message.retries + 1), "l": str(message.retries if is_final else _NO_LIMIT)}
        await self._brokers.connection(broker).ask(request, accept=STORED)


def describe(error: BaseException) -> str:
    """An error as text that fits in a property."""
    text = str(error) if isinstance(error, Reject | Retry) else "".join(traceback.format_exception_only(error))
    text = text.strip()[:ERROR_LENGTH_MAX].encode(errors="replace").decode()
    return text.replace("\x01", " ").replace("\x02", " ") or type(error).__name__
