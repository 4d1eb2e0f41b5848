"""Knows what each platform puts in its JSON payloads.

A platform has a set of keys and a reader. The reader is asked about each object that has one of
the keys, and returns no records if the object is not that platform's.
"""

from beam_pipelines.core.reading.platforms import (
    bluesky,
    discord,
    mastodon,
    meta,
    others,
    reddit,
    telegram,
    twitter,
)
from beam_pipelines.core.reading.platforms.common import Extracted, Payload, PlatformReader

# They are asked in this order.
_PLATFORMS: tuple[tuple[set[str], PlatformReader], ...] = (
    (bluesky.KEYS, bluesky.read),
    (mastodon.KEYS, mastodon.read),
    (others.WEIBO_KEYS, others.read_weibo),
    (twitter.KEYS, twitter.read),
    (reddit.KEYS, reddit.read),
    (telegram.KEYS, telegram.read),
    (others.YOUTUBE_KEYS, others.read_youtube),
    (discord.KEYS, discord.read),
    (meta.KEYS, meta.read),
)

# An object with none of these keys is a plain record.
KEYS = frozenset(key for keys, _ in _PLATFORMS for key in keys)


def read(payload: Payload) -> list[Extracted]:
    """Returns the records in a platform's payload, or none if it is of no known platform."""
    present = KEYS.intersection(payload)
    for keys, reader in _PLATFORMS:
        if not present.isdisjoint(keys) and (records := reader(payload)):
            return records
    return meta.read_section(payload) if len(payload) == 1 else []
