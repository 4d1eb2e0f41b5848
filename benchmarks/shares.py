"""Checks rondine-estimate's intervals against the truth of labelled sets, and times both commands.

coverage  How often the intervals of seeded samples hold the truth, and how wide they are.
folds     The same when one sheet both trains the model and corrects it.
peer      The distance from ppi_py's estimates.
million   The cost of sampling and estimating a million labelled posts.

Widths are over that of the labels' plain normal interval. The good model is logistic regression on
TF-IDF, with balanced classes, so its count is off. The bad one has seen 60 labels.
"""

import argparse
import csv
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from beam_pipelines.core.reading.write_table import write_table
from benchmarks import harness
from trainer.labels import sampling
from trainer.labels.sampling import Selection
from trainer.labels.shares import Estimator, GroupShares, Population

SETS = {
    "emotion": ("tweeteval-emotion", "label"),  # Optimism is the class of 9%.
    "offensive": ("tweeteval-offensive", "label"),
    "irony": ("tweeteval-irony", "label"),
    "sentipolc": ("sentipolc16", "iro"),
}
GROUP_SHARES = [0.35, 0.25, 0.17, 0.12, 0.07, 0.04]

Design = Callable[[np.random.Generator], list[Selection]]


@dataclass(frozen=True)
class LabelledSet:
    """All the parts of one public set. Its groups are by length, and differ in their shares."""

    features: csr_array | np.ndarray
    class_ids: np.ndarray
    groups: np.ndarray

    @classmethod
    def read(cls, name: str) -> "LabelledSet":
        stem, column = SETS[name]
        rows = []
        for path in sorted((harness.DATA / "labelled").glob(f"{stem}-*.csv")):
            with path.open(encoding="utf-8", newline="") as file:
                rows += csv.DictReader(file)
        texts = [row["text"] for row in rows]
        vectorizer = TfidfVectorizer(
            analyzer="char_wb", ngram_range=(3, 5), max_features=20_000, sublinear_tf=True
        )
        ranks = np.argsort(np.argsort(list(map(len, texts)), kind="stable")) / len(texts)
        return cls(
            vectorizer.fit_transform(texts),
            np.unique([row[column] for row in rows], return_inverse=True)[1],
            np.searchsorted(np.cumsum(GROUP_SHARES), ranks),
        )

    def predict(self, training: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Returns [rows, classes] from a model that has learnt the `training` rows."""
        model = LogisticRegression(C=5, class_weight="balanced", tol=3e-4, max_iter=300)
        model.fit(self.features[training], self.class_ids[training])
        probs = np.zeros((len(rows), self.class_ids.max() + 1))
        probs[:, model.classes_] = model.predict_proba(self.features[rows])
        return probs

    def cross_predict(self, training: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """Labels each post with the model that has learnt the other folds' training rows."""
        probs = np.zeros((len(folds), self.class_ids.max() + 1))
        for fold in np.unique(folds):
            rows = np.flatnonzero(folds == fold)
            probs[rows] = self.predict(training[folds[training] != fold], rows)
        return probs

    def population(self, probs: np.ndarray) -> Population:
        labels, nobody = np.eye(probs.shape[1])[self.class_ids], np.zeros(len(probs), bool)
        return Population(probs, labels, nobody, nobody, np.arange(len(probs)), self.groups)

    def good_and_bad(self) -> tuple[Population, Population]:
        """Neither model has seen a post that it labels, nor depends on any sample."""
        rows, rng = np.arange(len(self.groups)), np.random.default_rng(0)
        folds = rng.integers(5, size=len(rows))
        trainings = (rows, rng.choice(rows, 75, replace=False))
        good, bad = (self.population(self.cross_predict(each, folds)) for each in trainings)
        return good, bad


def estimator(population: Population, sheets: list[Selection]) -> Estimator:
    """Hides every label that the sheets lack."""
    is_labelled = np.zeros(len(population), bool)
    for sheet in sheets:
        is_labelled[sheet.rows] = True
    labels = population.labels * is_labelled[:, None]
    return Estimator(replace(population, labels=labels, is_labelled=is_labelled), sheets)


def design(groups: np.ndarray, *sheets: tuple[int, bool]) -> Design:
    """Each sheet is a size and whether it is stratified. It passes over the earlier ones."""

    def draw(rng: np.random.Generator) -> list[Selection]:
        drawn, free = [], np.arange(len(groups))
        for size, is_stratified in sheets:
            drawn.append(sampling.draw(free, groups * is_stratified, size, rng))
            free = np.setdiff1d(free, drawn[-1].rows, assume_unique=True)
        return drawn

    return draw


def summary(truth: np.ndarray, estimates: Iterable[GroupShares]) -> tuple[np.ndarray, np.ndarray]:
    """Returns each class's coverage, and its mean width over that of the labels' plain interval."""
    hits, widths, plain = [], [], []
    for each in estimates:
        if not np.isnan(each.low).any():
            hits.append((each.low <= truth) & (truth <= each.high))
            widths.append(each.high - each.low)
            variance = (1 - each.labels / each.posts) * truth * (1 - truth) / each.labels
            plain.append(2 * 1.96 * np.sqrt(variance))
    return np.mean(hits, axis=0), np.mean(widths, axis=0) / np.mean(plain, axis=0)


def report(title: str, population: Population, estimators: Iterator[Estimator], by: bool) -> None:
    members = [np.arange(len(population)), *(sampling.members_of(population.groups) if by else ())]
    estimates = [[each.whole, *(each.by_group() if by else ())] for each in estimators]
    whole, *groups = (
        summary(population.labels[rows].mean(axis=0), of_group)
        for rows, of_group in zip(members, zip(*estimates, strict=True), strict=True)
    )
    for name, (coverage, width) in {
        title: whole,
        "  by group": np.hstack(groups or [whole]),
    }.items():
        if by or name == title:
            print(
                f"  {name:<26} coverage {coverage.min():.1%} to {coverage.max():.1%}, mean "
                f"{coverage.mean():.1%}; width {width.min():.2f} to {width.max():.2f}",
                flush=True,
            )


def coverage(name: str, samples: int) -> None:
    posts = LabelledSet.read(name)
    good, bad = posts.good_and_bad()
    right = [np.mean(each.probs.argmax(axis=1) == posts.class_ids) for each in (good, bad)]
    shares = ", ".join(f"{share:.1%}" for share in good.labels.mean(axis=0))
    print(
        f"{name}: {len(good):,} posts; shares {shares}; accuracy {right[0]:.0%} and {right[1]:.0%}"
    )
    correlations = np.diag(np.corrcoef(good.probs.T, good.labels.T), k=good.probs.shape[1])
    print(f"  The good model allows widths of {np.sqrt(1 - correlations**2).round(2)} at best.")
    settings = {
        "400 labels": (good, [(400, False)], True),
        "50 labels": (good, [(50, False)], False),
        "300, stratified": (good, [(300, True)], True),
        "240 stratified, then 100": (good, [(240, True), (100, False)], True),
        "bad model, 400 labels": (bad, [(400, False)], True),
        "bad model, 50 labels": (bad, [(50, False)], False),
    }
    for title, (population, sheets, by) in settings.items():
        draw, rng = design(posts.groups, *sheets), np.random.default_rng(0)
        report(title, population, (estimator(population, draw(rng)) for _ in range(samples)), by)


def cross_fitting(name: str, samples: int) -> None:
    posts, rng = LabelledSet.read(name), np.random.default_rng(0)
    # A model is trained five times for each sample, and fewer features make that quick.
    features = normalize(TruncatedSVD(300, random_state=0).fit_transform(posts.features))
    posts = replace(posts, features=features)
    draw, rows = design(posts.groups, (500, False)), np.arange(len(posts.groups))
    print(f"{name}: one sheet of 500 labels trains the model and corrects it")

    def estimators(is_cross_fitted: bool) -> Iterator[Estimator]:
        for _ in range(samples if is_cross_fitted else samples // 10):
            sheets = draw(rng)
            if is_cross_fitted:
                probs = posts.cross_predict(sheets[0].rows, rng.integers(5, size=len(rows)))
            else:
                probs = posts.predict(sheets[0].rows, rows)
            yield estimator(posts.population(probs), sheets)

    truth = posts.population(np.zeros((len(rows), posts.class_ids.max() + 1)))
    report("five folds", truth, estimators(True), by=True)
    report("no folds, which is refused", truth, estimators(False), by=False)


def peer(name: str, samples: int, work: Path) -> None:
    """Compares on one class against the rest, which is the mean that ppi_py estimates."""
    good, rng = LabelledSet.read(name).good_and_bad()[0], np.random.default_rng(0)
    probs, labels = good.probs[:, -1], good.labels[:, -1]
    two = replace(good, probs=np.c_[probs, 1 - probs], labels=np.c_[labels, 1 - labels])
    sheets = [design(good.groups, (400, False))(rng) for _ in range(samples)]
    np.savez(work / "peer.npz", probs=probs, labels=labels, samples=[s[0].rows for s in sheets])
    theirs = np.array(harness.peer("ppi_shares", work / "peer.npz")["results"])
    ours = np.array([estimator(two, each).whole[:3] for each in sheets])[:, :, 0]
    distance = 100 * np.abs(ours - theirs)[:, 0]
    ratio = np.mean(ours[:, 2] - ours[:, 1]) / np.mean(theirs[:, 2] - theirs[:, 1])
    print(
        f"{name}: estimates differ by {distance.mean():.3f} points, at most {distance.max():.3f}. "
        f"Intervals are {ratio:.2f} as wide."
    )


def million(work: Path, count: int = 1_000_000) -> None:
    texts = [post["text"] for post in harness.read_posts(harness.DATA / "tweets" / "en-crisis*")]
    rng, classes = np.random.default_rng(0), np.array(["negative", "neutral", "positive"])
    probs = rng.dirichlet([0.5, 0.3, 0.2], count).round(7)
    table = pa.table(
        {
            "id": pa.array(np.arange(count) + 10**17).cast(pa.string()),
            "text": list(itertools.islice(itertools.cycle(texts), count)),
            "created_at": pa.array(np.arange(count) * 30 + 1_700_000_000, pa.timestamp("s", "UTC")),
            "label": classes[probs.argmax(axis=1)],
            **{f"probability_{name}": probs[:, index] for index, name in enumerate(classes)},
            "trained_on": np.zeros(count, bool),
            "truncated": np.zeros(count, bool),
            "skipped": pa.nulls(count, pa.string()),
        }
    )
    for suffix in ("parquet", "csv", "jsonl"):
        posts, sheet = work / f"posts.{suffix}", work / f"sheet-{suffix}.csv"
        write_table(str(posts), table.schema, map(pa.table, table.to_batches(65_536)))
        command = harness.python("trainer.sample", f"--input={posts}", f"--output={sheet}")
        print(f"{suffix}: sample {harness.measure([*command, '--size=2000'], log=work / 'log')}")
        with sheet.open(encoding="utf-8-sig", newline="") as file:
            header, *rows = csv.reader(file)
        with sheet.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *([*row[:3], rng.choice(classes)] for row in rows)])
        flags = [f"--labels={sheet}", "--by=week", f"--output={work / 'shares.csv'}"]
        command = harness.python("trainer.estimate", f"--input={posts}", *flags)
        print(f"{suffix}: estimate {harness.measure(command, log=work / 'log')}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["coverage", "folds", "peer", "million"])
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--samples", type=int, default=1000)
    arguments = parser.parse_args()
    print(harness.machine())
    with tempfile.TemporaryDirectory() as work:
        if arguments.part == "million":
            million(Path(work))
            return
        for name in arguments.sets:
            if arguments.part == "coverage":
                coverage(name, arguments.samples)
            elif arguments.part == "folds":
                cross_fitting(name, arguments.samples)
            else:
                peer(name, arguments.samples, Path(work))


if __name__ == "__main__":
    main()
