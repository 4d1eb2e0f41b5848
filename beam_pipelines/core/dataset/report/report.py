"""report.html: one self-contained page on what happened to the posts."""

import heapq
from collections import Counter
from dataclasses import dataclass
from importlib import resources
from typing import Self

import jinja2
import numpy as np

from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.log import REPORT, SPLITS, Log
from beam_pipelines.core.dataset.report.statistics import LONGEST_LENGTH, Statistics
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.settings import Settings

_BARS, _MOST_PERIODS = 32, 100
_MEANINGS = {
    "duplicate": "The same words as another post",
    "near_duplicate": "Nearly the same words as another post",
    "excluded": "Matches a post given with --exclude",
    "empty": "No text, or none after normalizing",
    "too_short": "Fewer words than --min_words",
    "too_long": "Longer than a row, with --long_text=drop",
    "language": "Not in one of --keep_languages",
    "retweet": "A retweet, with --drop_retweets",
    "unreadable": "Could not be decoded or parsed",
    "too_large": "Past the limit for one record",
    "delete_notice": "Says that a post was deleted",
    "removed": "Deleted by its author, or removed on request",
    "not_public": "A private or direct message",
    "author_limit": "Past --max_posts_per_author",
    "not_a_post": "An event or page that holds no post",
}


@dataclass(frozen=True)
class Report:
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
        return sum(shard.rows for shard in self.dataset.shards(kind))

    @property
    def fill(self) -> float:
        """The share of the records that is not padding."""
        places = (self.rows("train") + self.rows("eval")) * self.settings.records.max_seq_length
        shards = self.dataset.shards("train") + self.dataset.shards("eval")
        return sum(shard.tokens for shard in shards) / max(1, places)

    @property
    def unknown_share(self) -> float:
        uses, unknown = self.statistics.uses, self.preprocessing.tokenizer.special.unknown
        return float(uses[unknown:][:1].sum() / max(1, uses.sum())) if unknown is not None else 0.0

    def html(self) -> bytes:
        statistics, tokenizer = self.statistics, self.preprocessing.tokenizer
        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
        environment.filters["number"] = "{:,}".format
        environment.filters["percent"] = lambda share, digits=1: f"{share:.{digits}%}"
        template = (resources.files(__package__) / "report.html").read_text(encoding="utf-8")
        pieces = tokenizer.encode([text for _, _, text, _ in statistics.samples])
        samples = [
            (raw, text, [tokenizer.pieces[index] for index in ids])
            for (_, raw, text, _), ids in zip(statistics.samples, pieces, strict=True)
        ]
        page = environment.from_string(template).render(
            report=self,
            counts=self.dataset.counts,
            periods=_periods(statistics.days),
            languages=_languages(statistics.languages, self.dataset.counts.kept),
            authors=_busiest(statistics.authors),
            repairs=statistics.repairs,
            meanings=_MEANINGS,
            samples=samples,
            clusters=heapq.nlargest(10, statistics.clusters.items(), key=lambda item: item[1][0]),
            hashtags=heapq.nlargest(30, statistics.hashtags.items(), key=lambda item: item[1]),
            lengths=_bars(statistics.lengths, _longest_usual(statistics.lengths), open_ended=True),
            fills=_bars(statistics.fills, self.settings.records.max_seq_length),
            tokens=int(statistics.uses.sum()),
            used_pieces=int(np.count_nonzero(statistics.uses)),
            coverage=_coverage(statistics.uses),
        )
        return page.encode()


def _longest_usual(lengths: np.ndarray) -> int:
    """The length that all but one post in a thousand stay within."""
    within = int(np.searchsorted(np.cumsum(lengths), 0.999 * lengths.sum()))
    return min(max(within, _BARS), LONGEST_LENGTH)


def _bars(histogram: np.ndarray, top: int, open_ended: bool = False) -> list[tuple[str, int]]:
    """Labels and counts, over the values from 1 to `top`. The last bar takes all that are left."""
    width = -(-top // _BARS)
    bars = []
    for low in range(1, top + 1, width):
        high = min(low + width - 1, top)
        label = str(low) if low == high else f"{low}–{high}"
        if high == top and open_ended:
            label, high = f"{low}+", len(histogram)
        bars.append((label, int(histogram[low : high + 1].sum())))
    return bars


def _periods(days: dict[str, int]) -> list[tuple[str, int]]:
    """Posts by day, month or year: the finest that fits. Periods with no post have a bar too."""
    if not days:
        return []
    for unit in "DMY":
        dates = np.array(list(days), "datetime64[D]").astype(f"datetime64[{unit}]")
        places = (dates - dates.min()).astype(np.int64)
        if places.max() < _MOST_PERIODS:
            break
    counts = np.bincount(places, list(days.values())).astype(np.int64).tolist()
    return [(str(dates.min() + place), count) for place, count in enumerate(counts)]


def _languages(known: dict[str, int], kept: int) -> list[tuple[str, int]]:
    unknown = kept - sum(known.values())
    return Counter(known).most_common(10) + [("not known", unknown)] * bool(known and unknown)


def _busiest(authors: dict[str, int]) -> list[tuple[int, int]]:
    """How many posts the busiest 1, 10, … authors wrote. It names nobody."""
    written = np.cumsum(sorted(authors.values(), reverse=True))
    return [(size, int(written[size - 1])) for size in (1, 10, 100, 1000) if size <= len(written)]


def _coverage(uses: np.ndarray) -> list[tuple[int, float]]:
    """How much of the text the commonest 10, 100, … pieces make up."""
    covered = np.cumsum(np.sort(uses)[::-1]) / max(1, uses.sum())
    sizes = [size for size in (10, 100, 1000, 3000, 10_000, 30_000) if size < len(uses)]
    return [(size, float(covered[size - 1])) for size in sizes]


def write_views(log: Log) -> None:
    """Again if posts were removed meanwhile, since the report quotes some."""
    while True:
        shown, is_written = log.refresh(), False
        with log.unless_overtaken(), log.run() as run:
            for name, content in {REPORT: Report.of(shown).html(), SPLITS: splits(shown)}.items():
                run.work.write(name, content)  # So that a kill leaves no draft that no list names.
                log.folder.move(f"{run.work_name}/{name}", name)
            is_written = True
        if is_written and log.refresh().rebuilt_at == shown.rebuilt_at:
            return


def splits(dataset: Dataset) -> bytes:
    """For Hugging Face's `load_dataset`, which refuses a split that has no file."""
    held = {shard.path.rpartition("-")[2] for shard in dataset.shards("corpus")}
    lines = ["configs:", "- config_name: default", "  data_files:"]
    for name in ("train", "eval"):
        if f"{name}.parquet" in held:
            lines += [f"  - split: {name}", f"    path: corpus/*-{name}.parquet"]
    return "\n".join([*lines, ""]).encode()
