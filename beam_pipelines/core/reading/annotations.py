"""Finds the post inside a record of an annotation tool."""

from beam_pipelines.core.reading.platforms.common import Payload

# Each entry is the key that holds the post, and the keys that belong with it. The first of those
# holds the coders' work. A task's id and time are Label Studio's own, and not the post's.
_RECORDS = (
    ("data", ("annotations",)),  # Label Studio
    ("fields", ("responses", "id")),  # Argilla
)


def with_fields_on_top(payload: Payload) -> Payload:
    """Returns a tool's record as one flat row. Any other object comes back as it is."""
    for inner, outer in _RECORDS:
        if outer[0] in payload and isinstance(payload.get(inner), dict):
            return payload[inner] | {key: payload[key] for key in outer if key in payload}
    return payload
