"""What one user may see and do, by the same rights that the protocols ask for."""

import attrs

from qmesh.broker.access import Right, User, group_resource, topic_resource
from qmesh.topic_names import TOPIC_HOST

Resource = tuple[str, str]
"""A virtual host, and a name in it."""


@attrs.frozen
class AccessScope:
    user: User

    def topic(self, name: str) -> Resource:
        return TOPIC_HOST, topic_resource(name)

    def group(self, name: str) -> Resource:
        return TOPIC_HOST, group_resource(name)

    def reads(self, resource: Resource) -> bool:
        return self.user.may(Right.READ, *resource)
