"""Writes the two files that describe a dataset and are no part of it.

report.html is one self-contained page on what the posts are about, and what happened to them.
.huggingface.yaml lets Hugging Face's `load_dataset` open the folder.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple, Self

import jinja2
import numpy as np

from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.log import REPORT, SPLITS, Log
from beam_pipelines.core.dataset.report.contents import Contents
from beam_pipelines.core.dataset.report.statistics import FEW_VALUES, MAX_LENGTH, Statistics
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.settings import Settings
from beam_pipelines.core.tokenizers.tokenizer import Tokenizer

_MAX_BARS = 32
_MAX_PERIODS = {"D": 100, "W": 30, "M": 100, "Y": math.inf}  # By NumPy's units of time.
_BYTES_IN_A_CHARACTER = 4
_REASON_DESCRIPTIONS = {
    "duplicate": "The same words as another post",
    "near_duplicate": "Nearly the same words as another post",
    "excluded": "The same as a post of a test set",
    "empty": "No text, or none once it was normalized",
    "too_short": "Too few words",
    "too_long": "Too long for a row of training data",
    "language": "In a language that was not wanted",
    "retweet": "A retweet",
    "unreadable": "Could not be read",
    "too_large": "Too large for one record",
    "delete_notice": "Says that a post was deleted",
    "removed": "Deleted by its author, or removed on request",
    "edited": "An earlier version of a post that was edited",
    "not_public": "A private or direct message",
    "author_limit": "Its author has too many other posts",
    "not_a_post": "An event or page that holds no post",
}


class ValueOverTime(NamedTuple):
    """The posts that have one value in a kept column."""

    name: str
    posts: int
    periods: list[tuple[str, int]]


@dataclass(frozen=True)
class Report:
    """The figures of a whole dataset, for report.html and for the summary that prepare prints."""

    dataset: Dataset
    preprocessing: Preprocessing
    statistics: Statistics

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        stored = map(dataset.read_shard, dataset.shards("statistics"))
        statistics = Statistics.total(map(Statistics.from_bytes, stored))
        return cls(dataset, dataset.preprocessing(), statistics)

    @property
    def settings(self) -> Settings:
        return self.dataset.settings

    def rows(self, kind: str) -> int:
        """Returns the number of rows in the files of one kind, such as `train`."""
        return sum(shard.rows for shard in self.dataset.shards(kind))

    @property
    def fill(self) -> float:
        """The share of the records' positions that hold a token, and not padding."""
        capacity = (self.rows("train") + self.rows("eval")) * self.settings.records.max_seq_length
        shards = self.dataset.shards("train") + self.dataset.shards("eval")
        return sum(shard.tokens for shard in shards) / max(1, capacity)

    @property
    def unknown_share(self) -> float:
        """The share of all tokens that are the tokenizer's unknown token."""
        uses, unknown = self.statistics.uses, self.preprocessing.tokenizer.special.unknown
        if unknown is None or unknown >= len(uses):
            return 0.0
        return float(uses[unknown] / max(1, uses.sum()))

    def html(self) -> bytes:
        statistics = self.statistics
        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
        environment.filters["number"] = "{:,}".format
        environment.filters["percent"] = lambda share, digits=1: f"{share:.{digits}%}"
        template = (resources.files(__package__) / "report.html").read_text(encoding="utf-8")
        contents = Contents(self.dataset, self.preprocessing.settings)
        languages = _top_languages(statistics.languages, self.dataset.counts.kept)
        longest_length = _longest_usual_length(statistics.lengths)
        page = environment.from_string(template).render(
            report=self,
            # The folders above it may name a person.
            name=self.dataset.folder.path.rpartition("/")[2],
            counts=self.dataset.counts,
            periods=_posts_by_period(statistics.days, statistics.days),
            kept_columns=dict(self._kept_columns(contents)),
            languages=languages,
            authors=_posts_of_top_authors(statistics.authors),
            repairs=statistics.repairs,
            meanings=_REASON_DESCRIPTIONS,
            samples=self._tokenized_samples(),
            examples=contents.examples(),
            copied=contents.most_copied(statistics.clusters),
            sampled=len(contents.sample),
            words=contents.words(tag for tag, _ in languages[:3]),
            hashtags=contents.hashtags(),
            lengths=_bars(statistics.lengths, longest_length, open_ended=True),
            fills=_bars(statistics.fills, self.settings.records.max_seq_length),
            tokens=int(statistics.uses.sum()),
            used_pieces=int(np.count_nonzero(statistics.uses)),
            coverage=_vocabulary_coverage(statistics.uses),
        )
        return page.encode()

    def _kept_columns(self, contents: Contents) -> Iterator[tuple[str, list[ValueOverTime]]]:
        """Yields each kept column that has few values, with the posts over time of each value."""
        columns: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        for key, count in self.statistics.days_by_value.items():
            column, value, day = key.rsplit("\t", 2)
            columns[column][value][day] = count
        for column, values in sorted(columns.items()):
            # A block in which the column has many values was not counted.
            is_whole = sum(days.total() for days in values.values()) == self.dataset.counts.kept
            if not (is_whole and 1 < len(values) <= FEW_VALUES):
                continue
            names = contents.value_names(column)
            by_name: dict[str, Counter[str]] = defaultdict(Counter)
            for value, days in values.items():
                by_name[names.get(value, "(others)") or "(empty)"] += days
            rows = [
                ValueOverTime(name, days.total(), _posts_by_period(days, self.statistics.days))
                for name, days in by_name.items()
            ]
            if names:
                yield column, sorted(rows, key=lambda row: (-row.posts, row.name))

    def _tokenized_samples(self) -> list[tuple[str, str, list[tuple[str, bool]]]]:
        """Returns each sample's raw text, its normalized text, and the pieces of that."""
        samples, tokenizer = self.statistics.samples, self.preprocessing.tokenizer
        token_ids = tokenizer.encode([text for _, _, text, _ in samples])
        return [
            (raw, text, list(_readable_pieces(tokenizer, ids.tolist())))
            for (_, raw, text, _), ids in zip(samples, token_ids, strict=True)
        ]


def write_report_files(log: Log) -> None:
    """Writes report.html and .huggingface.yaml for the dataset's latest commit.

    If posts are removed meanwhile, it writes them again, since the report quotes some posts.
    """
    while True:
        dataset = log.refresh()
        is_written = False
        with log.suppress_if_rebuilt(), log.run() as run:
            contents = {REPORT: Report.of(dataset).html(), SPLITS: splits_yaml(dataset)}
            for name, content in contents.items():
                # A draft goes in the run's own folder, so a kill leaves no file that is on no list.
                run.work.write(name, content)
                log.folder.move(f"{run.work_name}/{name}", name)
            is_written = True
        if is_written and log.refresh().rebuilt_at == dataset.rebuilt_at:
            return


def splits_yaml(dataset: Dataset) -> bytes:
    """Returns the YAML that tells Hugging Face's `load_dataset` which files are in which split.

    A split that has no file is left out, because `load_dataset` would refuse it.
    """
    endings = {shard.path.rpartition("-")[2] for shard in dataset.shards("corpus")}
    lines = ["configs:", "- config_name: default", "  data_files:"]
    for name in ("train", "eval"):
        if f"{name}.parquet" in endings:
            lines += [f"  - split: {name}", f"    path: corpus/*-{name}.parquet"]
    return "".join(f"{line}\n" for line in lines).encode()


def _readable_pieces(tokenizer: Tokenizer, ids: list[int]) -> Iterator[tuple[str, bool]]:
    """Yields each piece as text, and whether it starts a word. A character's bytes are joined."""
    pending: list[int] = []
    for token_id in ids:
        pending.append(token_id)
        text = tokenizer.decode(pending)
        if not text.endswith("\ufffd") or len(pending) == 2 * _BYTES_IN_A_CHARACTER:
            yield text.strip().removeprefix("##") or "␣", bool(tokenizer.word_starts[pending[0]])
            pending = []


def _longest_usual_length(lengths: np.ndarray) -> int:
    """Returns the length that all but one post in a thousand stay within, given the histogram."""
    length = int(np.searchsorted(np.cumsum(lengths), 0.999 * lengths.sum()))
    return min(max(length, _MAX_BARS), MAX_LENGTH)


def _bars(histogram: np.ndarray, top: int, open_ended: bool = False) -> list[tuple[str, int]]:
    """Returns the label and the count of each bar, over the values from 1 to `top`.

    If `open_ended`, the last bar takes the values above `top` too.
    """
    width = math.ceil(top / _MAX_BARS)
    bars = []
    for low in range(1, top + 1, width):
        high = min(low + width - 1, top)
        label = str(low) if low == high else f"{low}–{high}"
        if high == top and open_ended:
            label, high = f"{low}+", len(histogram)
        bars.append((label, int(histogram[low : high + 1].sum())))
    return bars


def _posts_by_period(days: dict[str, int], all_days: dict[str, int]) -> list[tuple[str, int]]:
    """Counts posts by day, week, month or year: the finest in which `all_days` fit the plot.

    A period with no post has a bar too.
    """
    if not all_days:
        return []
    for unit, most in _MAX_PERIODS.items():
        dates = np.array(list(all_days), "datetime64[D]").astype(f"datetime64[{unit}]")
        offsets = (dates - dates.min()).astype(np.int64)
        if offsets.max() < most:
            break
    counts = np.bincount(offsets, [days.get(day, 0) for day in all_days]).astype(np.int64).tolist()
    return [(str(dates.min() + offset), count) for offset, count in enumerate(counts)]


def _top_languages(languages: dict[str, int], kept: int) -> list[tuple[str, int]]:
    rows = Counter(languages).most_common(10)
    unknown = kept - sum(languages.values())
    if rows and unknown:
        rows.append(("not known", unknown))
    return rows


def _posts_of_top_authors(authors: dict[str, int]) -> list[tuple[int, int]]:
    """Returns how many posts the busiest 1, 10, 100 and 1,000 authors wrote. It names nobody."""
    written = np.cumsum(sorted(authors.values(), reverse=True))
    return [(size, int(written[size - 1])) for size in (1, 10, 100, 1000) if size <= len(written)]


def _vocabulary_coverage(uses: np.ndarray) -> list[tuple[int, float]]:
    """Returns the share of all tokens that the commonest 10, 100, … pieces make up."""
    covered = np.cumsum(np.sort(uses)[::-1]) / max(1, uses.sum())
    sizes = [size for size in (10, 100, 1000, 3000, 10_000, 30_000) if size < len(uses)]
    return [(size, float(covered[size - 1])) for size in sizes]
