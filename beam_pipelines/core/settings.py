"""What a dataset fixes when it is made."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self

from beam_pipelines.core.languages import codes_in
from beam_pipelines.core.reading.posts import Fields
from beam_pipelines.core.records.schema import RecordSettings

Dedup = Literal["near", "exact", "none"]


@dataclass(frozen=True)
class Settings:
    """What every increment of a dataset shares, beside its preprocessing."""

    records: RecordSettings
    dedup: Dedup
    eval_fraction: float
    min_words: int = 0
    keep_languages: tuple[str, ...] = ()
    text_unit: Literal["line", "paragraph", "file"] = "line"  # Unless an increment names another.
    keep_line_breaks: bool = False
    fields: Fields = field(default_factory=Fields)  # An increment may name others, but for `keep`.
    eval_after: str | None = None  # An ISO time. Then it decides the split, and not the fraction.
    max_posts_per_author: int = 0  # 0 is no limit.
    drop_retweets: bool = False

    @property
    def languages(self) -> tuple[str, ...]:
        """`keep_languages` as codes. The first release stored them as they were typed."""
        return codes_in(",".join(self.keep_languages))

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        fields = content.get("fields", {})
        parsed: dict[str, Any] = {
            "records": RecordSettings(**content["records"]),
            "keep_languages": tuple(content["keep_languages"]),
            "fields": Fields(**fields | {"keep": tuple(fields.get("keep", ()))}),
        }
        return cls(**content | parsed)
