"""What each platform puts in its payloads. A platform is a module with `KEYS` and `read`.

`read` is asked about each object that has one of the keys, and gives nothing if it is not its own.
"""

from beam_pipelines.core.reading.platforms import (
    bluesky,
    discord,
    mastodon,
    meta,
    reddit,
    telegram,
    twitter,
    weibo,
    youtube,
)
from beam_pipelines.core.reading.platforms.common import Found, Payload

_PLATFORMS = (bluesky, mastodon, weibo, twitter, reddit, telegram, youtube, discord, meta)

# An object with none of these keys is an ordinary record.
KEYS = frozenset(key for platform in _PLATFORMS for key in platform.KEYS)


def read(payload: Payload) -> list[Found]:
    keys = KEYS.intersection(payload)
    for platform in _PLATFORMS:
        if not keys.isdisjoint(platform.KEYS) and (found := platform.read(payload)):
            return found
    return meta.read_section(payload) if len(payload) == 1 else []
