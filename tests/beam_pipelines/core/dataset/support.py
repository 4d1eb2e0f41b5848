"""The writer's operations without Beam, a way to interrupt them, and plain readers of the files."""

import contextlib
import functools
import gzip
import io
import json
import random
import threading
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq

from beam_pipelines.core.base import files
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.dataset.appending import Appender, clean_block, label_block, write_block
from beam_pipelines.core.dataset.authors import AuthorKey
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.increment_files import IncrementWriter
from beam_pipelines.core.dataset.log import Log, new_tag
from beam_pipelines.core.dataset.writer import Writer, make_add_commit
from beam_pipelines.core.lexicons import build_lexicon
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.reading.posts import Post
from beam_pipelines.core.reading.raw_blocks import to_blocks
from beam_pipelines.core.records.schema import RecordSettings
from beam_pipelines.core.settings import Settings
from beam_pipelines.core.tokenizers.building import from_alphabet

WORDS = [a + b + c for a in ("ba", "ce", "di", "fo", "gu") for b in "lmnrst" for c in "aeiou"]


def text(number, words=10):
    """Unlike the text of any other number."""
    return " ".join(random.Random(number).choices(WORDS, k=words))


def post(number, **more):
    return Post(**{"position": 1, "id": f"id-{number}-x", "text": text(number)} | more)


@functools.cache
def preprocessing(variant=0):
    """A token is a character, so that records can be read back. Each variant has other ids."""
    alphabet = [chr(code) for code in range(32, 127)]
    tokenizer = from_alphabet(alphabet[variant:] + alphabet[:variant])
    return Preprocessing(NormalizerSettings(language="none"), build_lexicon("none", ()), tokenizer)


def settings(dedup="near", layout="packed", **more):
    return Settings(RecordSettings(layout, 256, max_predictions_per_seq=39), dedup, 0.2, **more)


def block(records):
    posts = (post(each) if isinstance(each, int) else each for each in records)
    return pa.concat_tables(to_blocks(("in", each) for each in posts))


def empty(folder, **choices):
    return Writer.create_empty(folder, preprocessing(), settings(**choices))


def opened(folder):
    return Writer.open(Dataset.read(folder))


def stream(writer, *batches):
    with contextlib.closing(Appender(writer, ":memory:")) as appender:
        return [appender.add(new_tag(), block(batch)) for batch in batches]


def append(writer, records):
    """As prepare --append does, up to its commit."""
    with contextlib.closing(Appender(writer, ":memory:")) as finder, writer.log.run() as run:
        planned_on, clean = finder.catch_up(), clean_block(writer.cleaner, block(records))
        copies = finder.find_copies(clean.fingerprints)
        commit = write_block(run, writer.cleaner, clean, copies, author_key=AuthorKey.load())
        return writer.add(run, commit, planned_on)


def start(folder, records, source=None, variant=0, overwrite=False, model=None, **choices):
    """As prepare does, from posts that are no copies. `model` is what `read_classifier` gives."""
    log = Log(folder, Dataset.read(folder, faults=[]) if overwrite else None)
    log.sweep()
    fixed, classifier_files = model or (None, {})
    choices["classifier"] = fixed
    with log.run(f"{records} {variant} {choices}") as run:
        for name, content in (preprocessing(variant).files | classifier_files).items():
            run.work.write(name, content)
        chosen = preprocessing(variant)
        cleaner = Cleaner(chosen.settings, run.work, settings(**choices), new_tag())
        clean, key = label_block(cleaner, cleaner.clean(block(records))), AuthorKey.load()
        writer = IncrementWriter(cleaner, run.output, key)
        written = writer.write_single_block(clean, cleaner.fingerprints(clean))
        commit = make_add_commit(run, written, [source] if source else [], key)
        Writer(log, cleaner).start(run, commit, chosen, classifier_files)
    return log.dataset


def corpus(folder):
    return listed_rows(folder, "corpus")


def listed_rows(folder, kind):
    """The rows of the Parquet files of one kind, as the dataset lists them."""
    dataset = Dataset.read(folder)
    tables = (pq.read_table(io.BytesIO(dataset.read_shard(s))) for s in dataset.shards(kind))
    return [row for table in tables for row in table.to_pylist()]


def seen_in(folder, subfolder="corpus"):
    """The rows that a user gets who reads the folder whole, and knows nothing of the log."""
    names = [name for name in folder.names(subfolder) if not name.startswith(f"{subfolder}/.")]
    if folder.is_local:
        return pq.read_table(folder.join(subfolder)).to_pylist() if names else []
    tables = (pq.read_table(io.BytesIO(folder.read(name))) for name in names)
    return [row for table in tables for row in table.to_pylist()]


def ids(folder):
    return sorted(row["id"] for row in corpus(folder))


def rejects(folder):
    shards = Dataset.read(folder).shards("rejects")
    return [json.loads(line) for shard in shards for line in folder.read(shard.path).splitlines()]


def texts_in_records(content, tokenizer):
    """Of one TFRecord file, with the masks undone."""
    from tfx_bsl.coders.example_coder import ExampleToNumpyDict

    at, special = 0, tokenizer.special
    while at < len(content):
        size = int.from_bytes(content[at : at + 8], "little")
        row = ExampleToNumpyDict(content[at + 12 : at + 12 + size])
        row_ids, real = row["input_ids"].copy(), row["masked_lm_weights"] > 0
        row_ids[row["masked_lm_positions"][real]] = row["masked_lm_ids"][real]
        for number in range(1, row["sequence_ids"].max() + 1):
            own = row_ids[row["sequence_ids"] == number]
            assert (own[0], own[-1]) == (special.start, special.end)
            yield "".join(tokenizer.pieces[each] for each in own[1:-1])
        at += size + 16


def in_records(folder, kinds=("train", "eval")):
    dataset = Dataset.read(folder)
    tokenizer = dataset.preprocessing().tokenizer
    contents = (folder.read(shard.path) for kind in kinds for shard in dataset.shards(kind))
    return Counter(each for content in contents for each in texts_in_records(content, tokenizer))


def everything_in(folder):
    """Every file, listed or not, as its bytes and as what they decode to."""
    tokenizer, found = Dataset.read(folder).preprocessing().tokenizer, {}
    for name in folder.files_below():
        content = folder.read(name)
        found[name] = content.decode(errors="replace")
        if ".parquet" in name and content:
            found[name] += str(pq.read_table(io.BytesIO(content)).to_pylist())
        elif ".gz" in name and content:
            found[name] += gzip.decompress(content).decode()
        elif ".tfrecord" in name:
            found[name] += "\n".join(texts_in_records(content, tokenizer))
    return found


def unlisted(folder):
    """What is neither the dataset's, its log nor its views."""
    log = {"manifest.json", "report.html", ".huggingface.yaml"}
    dataset = Dataset.read(folder)
    log |= {f"commits/{n:09}.json" for n in range(dataset.started + 1, dataset.commit + 1)}
    return set(folder.files_below()) - dataset.paths - log


@contextlib.contextmanager
def overtaken(monkeypatch, rival):
    """`rival` runs just before the next commit is written."""
    commit = Log.try_commit

    def after_rival(*arguments):
        patch.undo()
        rival()
        return commit(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Log, "try_commit", after_rival)
        yield


class Killed(BaseException):
    """After it, as after SIGKILL, the process does nothing more to any file."""


class Interruptions:
    """Counts a process's file operations, and kills it or lets a rival run before one of them."""

    def __init__(self):
        self._processes = []
        self.kills = self.races = 0

    def run(self, work, kill_at=None, rival_at=None, rival=None):
        """Was it killed? A moment is an operation's number, or "commit+N" from its first one."""
        process = SimpleNamespace(done=0, committed_at=None, is_dead=False)
        process.kill_at, process.rival_at, process.rival = kill_at, rival_at, rival
        self._processes.append(process)
        try:
            work()
        except Killed:
            assert process.is_dead
        finally:
            self._processes.pop()
        return process.is_dead

    def before_operation(self, dying=lambda: None, is_commit=False):
        if not self._processes or threading.current_thread() is not threading.main_thread():
            return
        process = self._processes[-1]
        if process.is_dead:
            raise Killed
        process.done += 1
        if is_commit and process.committed_at is None:
            process.committed_at = process.done
        now = [process.done]
        if process.committed_at:
            now.append(f"commit+{process.done - process.committed_at}")
        if process.rival_at in now:
            self.races += 1
            process.rival()
        if process.kill_at in now:
            self.kills += 1
            process.is_dead = True
            dying()
            raise Killed

    @contextlib.contextmanager
    def installed(self):
        def counted(operation):
            def call(*arguments, **options):
                self.before_operation()
                return operation(*arguments, **options)

            return call

        @contextlib.contextmanager
        def create(folder, name, real=Folder.create, **options):
            def leave_a_draft():
                if folder.is_local and not name.endswith(".json"):
                    head, slash, tail = name.rpartition("/")
                    with real(folder, f"{head}{slash}.{tail}.0123abcd.partial") as draft:
                        draft.write(buffer.getvalue())

            yield (buffer := io.BytesIO())
            self.before_operation(leave_a_draft, is_commit=name.startswith("commits/"))
            with real(folder, name, **options) as file:
                file.write(buffer.getvalue())

        def delete(folder, names, real=Folder.delete):
            names = list(names)
            present = set(folder.files_below()) if names else ()
            for name in (each for each in names if each in present):
                counted(real)(folder, [name])

        plain = ("read", "names", "move", "delete_all")
        with (
            mock.patch.multiple(Folder, **{name: counted(getattr(Folder, name)) for name in plain}),
            # `patch.multiple` would take `create` for an option of its own.
            mock.patch.object(Folder, "create", create),
            mock.patch.object(Folder, "delete", delete),
            mock.patch.object(files.os, "fsync", lambda _: None),
        ):
            yield self
