"""The settings that are fixed when a dataset is made."""

from dataclasses import dataclass, field
from typing import Literal

from beam_pipelines.core.languages import codes_in
from beam_pipelines.core.reading.posts import Fields
from beam_pipelines.core.records.schema import RecordSettings

Dedup = Literal["near", "exact", "none"]


@dataclass(frozen=True)
class ClassifierSettings:
    """The classifier that labels every post of a dataset."""

    name: str  # It is only for messages.
    identity: str  # A hash of the model's weights, classes and preprocessing.
    columns: dict[str, str] = field(hash=False)  # The name of each answer, with its Arrow type.


@dataclass(frozen=True)
class Settings:
    """The settings that every increment of a dataset shares, apart from its preprocessing."""

    records: RecordSettings
    dedup: Dedup
    eval_fraction: float
    min_words: int = 0
    keep_languages: tuple[str, ...] = ()
    text_unit: Literal["line", "paragraph", "file"] = "line"  # A run may choose another.
    keep_line_breaks: bool = False
    fields: Fields = field(default_factory=Fields)  # A run may change all of them but `keep`.
    eval_after: str | None = None  # An ISO time. If set, it decides the split, not the fraction.
    max_posts_per_author: int = 0  # 0 means that there is no limit.
    drop_retweets: bool = False
    classifier: ClassifierSettings | None = None

    @property
    def languages(self) -> tuple[str, ...]:
        """`keep_languages` as ISO codes. A dataset may have stored them as they were typed."""
        return codes_in(",".join(self.keep_languages))
