"""What the local service asks of a source, and the bounded batch that a source fills."""

import math
import time
from dataclasses import dataclass, field
from typing import Any, Protocol

from google.api_core.exceptions import GoogleAPIError
from google.auth.exceptions import GoogleAuthError

from beam_pipelines.core.dataset.record_files import CHARACTERS_IN_A_SHARD
from beam_pipelines.core.reading.posts import Post, Reject

Record = tuple[str, Post | Reject]  # With the name of its file or message.

OUTAGES = (OSError, GoogleAPIError, GoogleAuthError)  # Faults that may pass.

RECORDS_IN_A_BATCH, BYTES_IN_A_BATCH = 32_768, 64 << 20
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60


def message_name(subscription: str, message_id: str) -> str:
    """What stands for the file in a reject, and in the id of a post that has none."""
    return f"{subscription.rpartition('/')[2]}/{message_id}"


@dataclass
class Batch:
    records: list[Record] = field(default_factory=list)
    records_elsewhere: int = 0  # Where a child process is given the batch without them.
    characters: int = 0
    arrived: float = math.inf  # When this service could first have had the oldest record.
    published: float = math.inf  # For messages, which may have waited long before that.
    files: dict[str, dict[str, Any]] = field(default_factory=dict)  # How far each was read.
    receipts: set[str] = field(default_factory=set)  # They name its messages.
    message_bytes: int = 0
    is_urgent: bool = False

    @property
    def is_full(self) -> bool:
        return (
            len(self.records) + self.records_elsewhere >= RECORDS_IN_A_BATCH
            or self.characters >= CHARACTERS_IN_A_SHARD
            or self.message_bytes >= BYTES_IN_A_BATCH
        )

    def add(self, name: str, record: Post | Reject) -> None:
        self.records.append((name, record))
        self.characters += len(record.text)


class Source(Protocol):
    def fill(self, batch: Batch) -> None:
        """Adds what is ready, until the batch is full. Does not wait for more."""

    def acknowledge(self, batch: Batch) -> None:
        """Told once the batch is committed."""

    def close(self) -> None: ...


@dataclass
class Backoff:
    """Pauses that double while something keeps failing."""

    pause: float = 0
    until: float = 0

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self.until

    def fail(self) -> None:
        self.pause = min(max(2 * self.pause, _FIRST_PAUSE), _LONGEST_PAUSE)
        self.until = time.monotonic() + self.pause
