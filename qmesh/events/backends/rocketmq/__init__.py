"""The bus on the RocketMQ protocol, which serves `vm://`, qmesh servers and Apache RocketMQ alike.

    qmesh-events-BUS    what was published, with the event type as its tag
    qmesh-later-BUS     delayed events, and retries and replays under a tag that only their handler reads
    qmesh-dead-BUS      dead letters, and the counts by which a crashing event is found

Each subscription is a consumer group whose filter never changes. A broker keeps one filter per group, so with a group
per handler, two releases side by side would overwrite each other's and skip events.
"""
