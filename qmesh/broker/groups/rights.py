"""A user's rights on topics and consumer groups, which are names in the topics' virtual host."""

from typing import Final

import msgspec

from qmesh import topic_names
from qmesh.broker.access import Right, User, group_resource, topic_resource
from qmesh.broker.errors import PreconditionFailedError
from qmesh.logs import quoted
from qmesh.topic_names import TOPIC_HOST

_RESOURCE_LENGTH_MAX: Final = 1024  # A user remembers its verdicts, by name.


class TopicRights(msgspec.Struct, frozen=True):
    """Each check raises `AccessRefusedError`. Check before looking a name up, so that a refusal reveals nothing."""

    user: User

    def check_topic(self, right: Right, topic: str) -> None:
        if not self.user.unrestricted:
            self._check(right, topic_resource(topic))

    def check_group(self, right: Right, group: str) -> None:
        if not self.user.unrestricted:
            self._check(right, group_resource(group))

    def may_read(self, topic: str) -> bool:
        return self._may(Right.READ, topic_resource(topic))

    def may_write(self, topic: str) -> bool:
        return self._may(Right.WRITE, topic_resource(topic))

    def may_join(self, group: str) -> bool:
        return self._may(Right.READ, group_resource(group))

    def sees_topic(self, topic: str) -> bool:
        """Any right shows a topic. Everyone sees the default topic, whose route a producer uses for a new one."""
        return topic == topic_names.DEFAULT_TOPIC or any(self._may(right, topic_resource(topic)) for right in Right)

    def sees_group(self, group: str) -> bool:
        return any(self._may(right, group_resource(group)) for right in Right)

    def check_sees_topic(self, topic: str) -> None:
        if not self.sees_topic(topic):
            self.check_topic(Right.READ, topic)

    def _check(self, right: Right, resource: str) -> None:
        if len(resource) > _RESOURCE_LENGTH_MAX:
            raise PreconditionFailedError(f"{quoted(resource)} is longer than any topic's or group's name")
        self.user.check(right, TOPIC_HOST, resource)

    def _may(self, right: Right, resource: str) -> bool:
        user = self.user
        return user.unrestricted or (len(resource) <= _RESOURCE_LENGTH_MAX and user.may(right, TOPIC_HOST, resource))
