"""What the local service asks of a source, and the bounded batch that a source fills."""

import math
import time
from dataclasses import dataclass, field
from typing import Protocol

from google.api_core.exceptions import GoogleAPIError
from google.auth.exceptions import GoogleAuthError

from beam_pipelines.core.dataset.sources import SourceEntry
from beam_pipelines.core.encoding import CHARACTERS_IN_A_SHARD
from beam_pipelines.core.reading.posts import Post, Reject

NamedRecord = tuple[str, Post | Reject]  # The string names its file or message.

OUTAGES = (OSError, GoogleAPIError, GoogleAuthError)  # These may pass, and so are retried.

RECORDS_IN_A_BATCH = 32_768
BYTES_IN_A_BATCH = 64 << 20
_FIRST_PAUSE = 0.5  # Both are in seconds.
_LONGEST_PAUSE = 60


def message_name(subscription: str, message_id: str) -> str:
    """Returns what stands for the file's name in a message's reject, or in an id made for it."""
    return f"{subscription.rpartition('/')[2]}/{message_id}"


@dataclass
class Batch:
    """The records that go into the next commit."""

    records: list[NamedRecord] = field(default_factory=list)
    records_elsewhere: int = 0  # The parent's records, which are not sent to a child process.
    characters: int = 0
    arrived: float = math.inf  # When this service could first have had the oldest record.
    published: float = math.inf  # When its oldest message was published, perhaps long before.
    consumed: dict[str, SourceEntry] = field(default_factory=dict)  # By the source's name.
    receipts: set[str] = field(default_factory=set)  # They name its messages.
    message_bytes: int = 0
    is_urgent: bool = False  # It should be committed without waiting for more.
    most_records: float = math.inf  # A slow classifier needs smaller batches than the usual.

    @property
    def is_full(self) -> bool:
        return (
            len(self.records) + self.records_elsewhere >= min(self.most_records, RECORDS_IN_A_BATCH)
            or self.characters >= CHARACTERS_IN_A_SHARD
            or self.message_bytes >= BYTES_IN_A_BATCH
        )

    def add(self, name: str, record: Post | Reject) -> None:
        self.records.append((name, record))
        self.characters += len(record.text)


class Source(Protocol):
    """Where the service gets its records from."""

    def fill(self, batch: Batch) -> None:
        """Adds what is ready, until the batch is full. Does not wait for more."""

    def acknowledge(self, batch: Batch) -> None:
        """Is called once the batch has been committed."""

    def close(self) -> None: ...


@dataclass
class Backoff:
    """A pause that doubles for as long as something keeps failing."""

    pause: float = 0
    until: float = 0

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self.until

    def fail(self) -> None:
        self.pause = min(max(2 * self.pause, _FIRST_PAUSE), _LONGEST_PAUSE)
        self.until = time.monotonic() + self.pause
