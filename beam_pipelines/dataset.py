"""rondine-dataset: looks at a dataset, checks it, compacts it, and removes posts from it.

In Python, `read` also returns its posts.
"""

import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from beam_pipelines.core.base.console import say
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.json_files import to_json
from beam_pipelines.core.dataset import compaction, leftovers, verifying
from beam_pipelines.core.dataset.commits import Counts
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.core.dataset.following import CommittedPosts, read_committed
from beam_pipelines.core.dataset.labelling import describe_labels
from beam_pipelines.core.dataset.removal.remove import Removal, apply_due
from beam_pipelines.core.dataset.removal.remove import remove as remove_posts
from beam_pipelines.core.dataset.writer import Writer
from beam_pipelines.core.options import cli
from beam_pipelines.core.options.cli import Options, option
from beam_pipelines.core.preprocessing import may_hold_single_posts
from beam_pipelines.core.reading import name_lists
from beam_pipelines.errors import UserError

__all__ = [
    "CompactOptions",
    "InfoOptions",
    "ReadOptions",
    "RemoveOptions",
    "VerifyOptions",
    "compact",
    "info",
    "read",
    "remove",
    "verify",
]

_MISSING_NAMES_SHOWN = 5


@dataclass(frozen=True, kw_only=True)
class _DataOptions(Options):
    data: str = option("The dataset folder, local or gs://.")


@dataclass(frozen=True, kw_only=True)
class InfoOptions(_DataOptions):
    """Says what a dataset holds.

    rondine-dataset info --data=data
    """

    json: bool = option("Print it as one JSON object.", False)


@dataclass(frozen=True, kw_only=True)
class ReadOptions(_DataOptions):
    """Says which of a dataset's posts `read` returns."""

    after_commit: int | None = option("Only the posts added after this commit.", None, minimum=0)


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(_DataOptions):
    """Checks every file against its checksum, the log for gaps, and the folder for strays.

    rondine-dataset verify --data=data
    """


@dataclass(frozen=True, kw_only=True)
class CompactOptions(_DataOptions):
    """Merges small commits into a few large shards, and applies deletion notices that are due.

    rondine-dataset compact --data=data
    """


@dataclass(frozen=True, kw_only=True)
class RemoveOptions(_DataOptions):
    """Takes posts out of every file of a dataset, with their retweets, and keeps them out.

    rondine-dataset remove --data=data --ids=deleted.txt
    """

    ids: str | None = option("A file of post ids: one a line, or a table's id column.", None)
    authors: str | None = option(
        "A file of authors, by name or account id: one a line, or a table's author column.", None
    )


def info(options: InfoOptions) -> dict[str, Any]:
    """Returns the counts, sizes and settings of the whole dataset as it stands."""
    dataset = Dataset.read(Folder.at(options.data))
    shards = dataset.data_files
    return {
        "counts": asdict(dataset.counts),
        "rows": {kind: sum(s.rows for s in dataset.shards(kind)) for kind in ("train", "eval")},
        "tokens": sum(shard.tokens for shard in shards),
        "files": len(shards),
        "bytes": sum(shard.size for shard in shards),
        "commit": dataset.commit,
        "increments": len(dataset.increments),
        "removals_due": bool(dataset.due),
        "abandoned_work": leftovers.abandoned_work(dataset.folder),
        "vocab_size": dataset.header.vocab_size,
        "settings": asdict(dataset.settings),
    }


def read(options: ReadOptions) -> CommittedPosts:
    """Returns the committed posts and their labels as `table`, and the `commit` to go on from."""
    return read_committed(Dataset.read(Folder.at(options.data)), options.after_commit)


def verify(options: VerifyOptions) -> list[str]:
    """Returns a line for each fault, so an empty list means that the dataset is sound."""
    folder = Folder.at(options.data)
    unfinished = verifying.find_unfinished(folder)
    if unfinished and not Dataset.exists(folder):
        return unfinished
    return [*verifying.find_faults(folder), *unfinished]


def compact(options: CompactOptions) -> Removal:
    """Applies the deletion notices that are due, compacts, and returns what they took out."""
    writer = Writer.open(Dataset.read(Folder.at(options.data)), repair=True)
    removed = apply_due(writer)
    compaction.compact(writer)
    return removed


def remove(options: RemoveOptions) -> Removal:
    """Removes and bans the listed posts and authors, and returns what was found and taken out."""
    if not (options.ids or options.authors):
        raise UserError("Say what to remove, with --ids=FILE or --authors=FILE.")
    ids = name_lists.read_ids(options.ids) if options.ids else []
    authors = name_lists.read_authors(options.authors) if options.authors else []
    return remove_posts(_writer(options), ids, authors)


def _writer(options: _DataOptions) -> Writer:
    return Writer.open(Dataset.read(Folder.at(options.data)))


def _show_info(options: InfoOptions) -> None:
    facts = info(options)
    if options.json:
        sys.stdout.buffer.write(to_json(facts))
        return
    rows, records = facts["rows"], facts["settings"]["records"]
    print(f"{Counts(**facts['counts'])}.")
    print(
        f"{rows['train']:,} train and {rows['eval']:,} eval rows of {records['max_seq_length']} "
        f"tokens, {records['layout']}; {facts['vocab_size']:,} pieces in the vocabulary."
    )
    if labels := facts["counts"]["labels"]:
        print(describe_labels(facts["settings"]["classifier"]["name"], labels))
    print(_describe_size(facts))
    if facts["removals_due"]:
        print("Deletion notices are waiting. rondine-dataset compact applies them.")
    for name in facts["abandoned_work"]:
        print(f"{name} holds the raw posts of a run that has not finished. Do not share it.")


def _show_faults(options: VerifyOptions) -> None:
    if faults := verify(options):
        say("\n".join(faults))
        raise UserError(
            f"{options.data} is not sound. rondine-dataset compact makes lost records, "
            "fingerprints and statistics again. Other lost files must be restored."
        )
    print(f"{options.data} is sound.")


def _show_compaction(options: CompactOptions) -> None:
    print("Before:", _describe_size(info(InfoOptions(data=options.data))))
    removed = compact(options)
    if removed.posts:
        print(f"Posts removed, as deletion notices and edits asked: {removed.posts:,}.")
    _show_restored(removed)
    print("Now:", _describe_size(info(InfoOptions(data=options.data))))


def _show_removal(options: RemoveOptions) -> None:
    removed = remove(options)
    for name, (found, given) in {"Ids": removed.ids, "Authors": removed.authors}.items():
        if given:
            print(f"{name} found in the dataset: {found:,} of {given:,}.")
    if removed.absent:
        names = ", ".join(removed.absent[:_MISSING_NAMES_SHOWN])
        if len(removed.absent) > _MISSING_NAMES_SHOWN:
            names += f" and {len(removed.absent) - _MISSING_NAMES_SHOWN:,} more"
        print(f"Not found: {names}. Are they spelt as in the input?")
    if removed.without_author:
        print(f"Posts with no author, which only --ids can remove: {removed.without_author:,}.")
    print(f"Posts removed: {removed.posts:,}. Rejects blanked: {removed.rejects:,}.")
    if removed.copies:
        print(f"Copies and retweets removed from copies/: {removed.copies:,}.")
    _show_restored(removed)
    if not (removed.ids[0] or removed.authors[0]):
        raise UserError(
            "Nothing that was listed is in the dataset, or it was removed before. A post that "
            "comes later under one of these names is kept out."
        )
    print("None of them can be added again. Models that are already trained have not changed.")
    if may_hold_single_posts(Folder.at(options.data)):
        print(
            "The first release made this dataset's preprocessing/, which may still hold their "
            "words. rondine-prepare --overwrite makes a new one, and leaves these posts out."
        )


def _show_restored(removed: Removal) -> None:
    if removed.restored:
        print(f"Copies that took a removed post's place: {removed.restored:,}.")


def _describe_size(facts: dict[str, Any]) -> str:
    return (
        f"{facts['files']:,} files, {facts['bytes'] / 1e6:,.1f} MB, at commit {facts['commit']:,}."
    )


_COMMANDS: dict[str, tuple[type[Options], Callable[[Any], None]]] = {
    "info": (InfoOptions, _show_info),
    "verify": (VerifyOptions, _show_faults),
    "compact": (CompactOptions, _show_compaction),
    "remove": (RemoveOptions, _show_removal),
}


def main() -> None:
    if chosen := [argument for argument in sys.argv[1:] if argument in _COMMANDS]:
        sys.argv.remove(chosen[0])
        cli.run(*_COMMANDS[chosen[0]])
    lines = [
        f"  {name:<9}{str(kind.__doc__).splitlines()[0]}" for name, (kind, _) in _COMMANDS.items()
    ]
    usage = "\n".join(["Usage: rondine-dataset COMMAND --data=FOLDER", "", *lines])
    if not {"--help", "-h"} & set(sys.argv):
        sys.exit(usage)
    print(usage)


if __name__ == "__main__":
    main()
