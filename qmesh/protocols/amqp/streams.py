"""The consumer arguments by which every AMQP version reads a stream."""

from collections.abc import Mapping
from typing import TypedDict


class StreamOptions(TypedDict):
    """Keywords of `Session.consume`."""

    stream_offset: object
    stream_filter: object
    match_unfiltered: object


def stream_options(arguments: Mapping[str, object]) -> StreamOptions:
    return StreamOptions(
        stream_offset=arguments.get("x-stream-offset"),
        stream_filter=arguments.get("x-stream-filter"),
        match_unfiltered=arguments.get("x-stream-match-unfiltered"),
    )
