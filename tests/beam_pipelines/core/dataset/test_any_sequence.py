"""Random sequences of writers that race and are killed, against a model of what must be there.

A short run is among the quick tests. RONDINE_KILLS=1000 is the full size of the extended ones.
"""

import contextlib
import itertools
import os
import random
import sys
from collections import Counter, defaultdict
from operator import itemgetter

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset import compaction, log
from beam_pipelines.core.dataset.appending import Appender, label_block
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.increment_files import IncrementWriter
from beam_pipelines.core.dataset.leftovers import is_data_file_name
from beam_pipelines.core.dataset.post_files import DATA_FOLDERS
from beam_pipelines.core.dataset.publishing import PUBLISHED_FOLDERS, name_before_commit
from beam_pipelines.core.dataset.removal import remove as removal
from beam_pipelines.core.dataset.verifying import find_faults
from beam_pipelines.core.dataset.writer import make_add_commit
from beam_pipelines.core.dedup import verdicts
from beam_pipelines.core.options.classifier import read_classifier
from beam_pipelines.core.reading.posts import Reject
from beam_pipelines.dataset import ReadOptions, read
from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.dataset import support
from tests.beam_pipelines.tiny_classifier import answer

KILLS = int(os.environ.get("RONDINE_KILLS", 0))
FILES = 12
# Named as a careless pattern would match them.
FOREIGN = [name_before_commit(f"{kind}/0123456789abcdef-00000.parquet") for kind in DATA_FOLDERS]
FOREIGN += ["commits/000000001.txt", "commits/checkpoints/mine.json", "preprocessing/clean.py"]
EARLY_FOREIGN = ["_work/thesis/chapter.tex", "_work/0123456789abcdef/notes", "report-2025.html"]


def posts_of(file):
    """Each file shares two posts with the next, and has a copy of a post of a distant one."""
    copied = deletable_in((file + FILES // 2) % FILES)
    copy = support.post(copied, id=f"copy-{copied}")
    return [*map(support.post, range(4 * file, 4 * file + 6)), copy]


def deletable_in(file):
    return 4 * file + 2


def source(file):
    return {"path": f"{file}.jsonl", "content": str(file)}


operations = st.tuples(
    st.sampled_from(
        ["prepare", "overwrite", "compact", "remove", "delete", *["append", "stream"] * 2]
    ),
    st.integers(0, FILES - 1),
)


class Writers(RuleBasedStateMachine):
    def __init__(self, folder, interruptions, model):
        super().__init__()
        self.model = model
        self.folder, self.interruptions, self.foreign = folder, interruptions, []
        self.added, self.removed = defaultdict(set), set()  # Acknowledged; the first by dataset.
        self.maybe_added, self.maybe_removed = set(), set()
        self.id, self.may_change, self.must_change, self.appender = None, False, False, None
        self.followed, self.followed_to = Counter(), None  # What a follower has read, and up to.

    @initialize(luck=st.integers(0, 2**32))
    def begin(self, luck):
        self.chance = random.Random(luck)
        self.plant(EARLY_FOREIGN)

    @rule(first=operations, second=operations, races=st.sampled_from([True, True, False]))
    def step(self, first, second, races):
        """Either writer may be killed, and the second runs between two steps of the first."""
        if self.id is None:
            first = ("prepare", first[1])

        def moment(share):
            """Most can go wrong around a commit."""
            moments = [
                self.chance.randint(1, 70),
                "commit+0",
                f"commit+{self.chance.randint(1, 30)}",
            ]
            return self.chance.choice(moments) if self.chance.random() < share else None

        def rival():
            self.interruptions.run(self.users_see_only_what_is_committed)
            self.interruptions.run(lambda: self.attempt(*second), moment(0.3))
            self.interruptions.run(self.users_see_only_what_is_committed)

        rival_at = moment(races)
        is_dead = self.interruptions.run(
            lambda: self.attempt(*first, is_alone=rival_at is None),
            moment(0.5 if races else 0.8),
            rival_at,
            rival,
        )
        if is_dead and first[0] == "stream":
            self.appender = None

    def attempt(self, name, file, is_alone=False):
        try:
            getattr(self, name)(file)
        except (UserError, FileNotFoundError):
            # A loser may stop with one line. Alone, only a second start or a stale stream may.
            if is_alone and name != "stream" and not (name == "prepare" and self.id):
                raise

    def prepare(self, file, overwrite=False):
        self.may_change = self.may_change or overwrite or self.id is None
        self.maybe_added.add(file)
        dedup = ("near", "none")[file % 2]
        model = self.model if file % 4 < 2 else None
        dataset = support.start(
            self.folder, posts_of(file), source(file), file % 3, overwrite, model, dedup=dedup
        )
        self.added[dataset.id].add(file)
        self.must_change = True

    def overwrite(self, file):
        self.prepare(file, overwrite=True)

    def append(self, file):
        writer = support.opened(self.folder)
        with contextlib.closing(Appender(writer, ":memory:")) as finder:
            planned_on = finder.catch_up()
            if source(file)["path"] in planned_on.sources:
                return
            self.maybe_added.add(file)
            block = label_block(writer.cleaner, writer.cleaner.clean(support.block(posts_of(file))))
            prints = writer.cleaner.fingerprints(block)
            found = verdicts.find_duplicates(prints, finder.index, planned_on.settings.dedup)
        with writer.log.run(f"append {file}") as run:
            files = IncrementWriter(writer.cleaner, run.output)
            written = files.write_single_block(verdicts.apply(block, prints, found), prints)
            writer.add(run, make_add_commit(run, written, [source(file)]), planned_on)
        self.added[planned_on.id].add(file)

    def stream(self, file):
        """It lives on from step to step, so what it knows grows old."""
        appender, self.appender = self.appender, None
        appender = appender or Appender(support.opened(self.folder), ":memory:")
        planned_on = appender.writer.dataset
        if source(file)["path"] not in planned_on.sources:
            self.maybe_added.add(file)
            block = support.block(posts_of(file))
            appender.add(log.new_tag(), block, [source(file)], planned_on=planned_on)
            self.added[planned_on.id].add(file)
        self.appender = appender

    def compact(self, _):
        compaction.compact(support.opened(self.folder))

    def remove(self, file):
        writer, id = support.opened(self.folder), support.post(4 * file + 1).id
        self.maybe_removed.add(id)
        removal.remove(writer, [id], [])
        self.removed.add(id)

    def delete(self, file):
        """Its author deletes a post, whose copy must take its place."""
        writer, id = support.opened(self.folder), support.post(deletable_in(file)).id
        self.maybe_removed.add(id)
        support.stream(writer, [Reject(1, "delete_notice", "", id=id)])
        removal.apply_due(writer)
        self.removed.add(id)

    def plant(self, names):
        for name in names:
            self.folder.write(name, b"mine")
        self.foreign += names

    @invariant()
    def nothing_is_lost_doubled_or_wrongly_deleted(self):
        folder = self.folder
        assert [folder.read(name) for name in self.foreign] == [b"mine"] * len(self.foreign)
        if not Dataset.exists(folder):
            assert self.id is None and not self.must_change
            return
        strays = [folder.join(name) for name in sorted(self.foreign) if is_data_file_name(name)]
        dataset = Dataset.read(folder)
        named = [fault.partition(" is a stray")[0] for fault in find_faults(folder)]
        # What a cancelled run wrote before it was killed is a stray until the next writer comes.
        assert [
            each for each in named if not any(tag in each for tag in dataset.cancelled)
        ] == strays
        assert self.may_change if dataset.id != self.id else not self.must_change
        if self.id is None:
            self.plant(FOREIGN)
        if dataset.id != self.id:
            self.followed.clear()
        self.id, self.may_change, self.must_change = dataset.id, False, False

        held = {int(each["content"]) for each in dataset.sources.values()}
        assert self.added[dataset.id] <= held <= self.maybe_added
        posts = [post for file in held for post in posts_of(file)]
        assert dataset.counts.read - dataset.counts.dropped.get("delete_notice", 0) == len(posts)
        rows, copies = support.corpus(folder), support.listed_rows(folder, "copies")
        expected, texts = Counter(post.id for post in posts), Counter(row["text"] for row in rows)
        if dataset.settings.dedup != "none":
            expected = Counter(set(expected))
            assert set(texts.values()) <= {1}
        kept = Counter(row["id"] for row in rows)
        found = kept | Counter({row["id"] for row in copies})  # A post may be its own copy.
        assert found <= expected and set(expected - found) <= self.maybe_removed
        assert not self.removed & set(found)
        if not dataset.due:  # Every copy has an original, or has taken its place.
            assert {row["duplicate_of"] for row in copies} <= {row["id"] for row in rows}
        assert support.in_records(folder) == texts
        labelled = (
            sorted(rows + copies, key=itemgetter("id")) if dataset.settings.classifier else []
        )
        labels = sorted(support.listed_rows(folder, "labels"), key=itemgetter("id"))
        assert labels == [{"id": row["id"]} | answer(row["text"]) for row in labelled]
        assert dataset.counts.labels == Counter(row["label"] for row in labels)

        if self.chance.random() < 0.5:
            new = read(ReadOptions(data=folder.path, after_commit=self.followed_to))
            self.followed.update(new.table["id"].to_pylist())
            self.followed_to = new.commit
            assert kept <= self.followed <= expected

    @invariant()
    def users_see_only_what_is_committed(self):
        """They see files of the latest commit, or of the one before until it is published."""
        folder = self.folder
        names = (name for subfolder in PUBLISHED_FOLDERS for name in folder.names(subfolder))
        visible = {name for name in names if "/." not in name}
        if not Dataset.exists(folder):
            assert not visible
            return
        dataset = Dataset.read(folder)
        change = dataset.publication
        earlier = dataset.paths.difference(change.added).union(change.withdrawn)
        assert visible <= dataset.paths or visible <= earlier
        for subfolder in PUBLISHED_FOLDERS:
            seen = Counter(row["id"] for row in support.seen_in(folder, subfolder))
            committed = Counter(row["id"] for row in support.listed_rows(folder, subfolder))
            if change.is_carried_out(folder):
                assert seen == committed
            elif visible <= dataset.paths:
                assert seen <= committed

    def teardown(self):
        """Once every run is known to be dead, nothing is left of any."""
        if self.id and not sys.exc_info()[1]:
            support.opened(self.folder).log.sweep(cancel_if=lambda run: True)
            self.nothing_is_lost_doubled_or_wrongly_deleted()
            assert Dataset.read(self.folder).publication.is_carried_out(self.folder)
            self.users_see_only_what_is_committed()
            left = support.unlisted(self.folder) - set(self.foreign)
            assert not {name for name in left if not name.startswith("commits/checkpoints/")}


def run_sequences(root, classifier, kills, examples, steps):
    """Runs seeded sequences until so many writers have been killed."""
    numbers, seeds, model = itertools.count(), itertools.count(), read_classifier(classifier)
    quick = settings(
        max_examples=examples,
        stateful_step_count=steps,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    with support.Interruptions().installed() as interruptions:
        while interruptions.kills < kills:

            @seed(next(seeds))
            def machine():
                return Writers(Folder(f"{root}/run[{next(numbers)}]"), interruptions, model)

            run_state_machine_as_test(machine, settings=quick)
    print(f"{interruptions.kills} kills and {interruptions.races} races")
    assert interruptions.races


@pytest.fixture(autouse=True)
def frequent_checkpoints(monkeypatch):
    monkeypatch.setattr(log, "COMMITS_BETWEEN_CHECKPOINTS", 4)


def test_a_short_sequence_of_writers(tmp_path, classifier, impatient):
    run_sequences(str(tmp_path), classifier, kills=12, examples=3, steps=15)


@pytest.mark.parametrize("place", ["disk", "bucket"])
@pytest.mark.extended
def test_any_sequence_of_writers(place, tmp_path, bucket, classifier, impatient):
    root = bucket if place == "bucket" else str(tmp_path)
    run_sequences(
        root, classifier, KILLS or {"disk": 40, "bucket": 15}[place], examples=4, steps=20
    )
