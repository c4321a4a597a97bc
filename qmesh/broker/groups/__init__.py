"""Consumer and producer groups: members, offsets, queue locks, retries and transaction checks.

They know no protocol. A listener's connection takes part as a `GroupClient`, through `Session.topics`.
"""
