"""The settings that every reader takes, and the posts, rejects and errors that it gives."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

from beam_pipelines.core.reading.unparsed import text_of_broken
from beam_pipelines.errors import UserError

TextUnit = Literal["line", "paragraph", "file"]

NO_FIELD = "none"  # In `Fields`, this says that no time or no author is wanted.

_DATE_ORDERS = {":dmy": True, ":mdy": False}
_DIGESTED_FIELDS = 11  # A Post had so many fields when digests were first stored.
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Fields:
    """The columns that the user has named.

    Each is a column's name or number, or a JSON key. None means that the usual names are tried.
    """

    text: str | None = None
    time: str | None = None  # It may end in :dmy or :mdy.
    author: str | None = None
    keep: tuple[str, ...] = ()  # Further columns, whose cells become `Post.fields`.

    are_labels: ClassVar[bool] = False
    keep_flag: ClassVar[str] = "keep_fields"  # The option that gives `keep`.

    @property
    def day_first(self) -> bool | None:
        """The order of day and month that `time` asks for, or None if it asks for none."""
        return _DATE_ORDERS.get((self.time or "")[-4:].lower())

    @property
    def time_column(self) -> str | None:
        """`time` without its :dmy or :mdy."""
        return (self.time if self.day_first is None else (self.time or "")[:-4]) or None


class LabelFields(Fields):
    """Fields whose `keep` names label columns: none of them is taken for the text."""

    are_labels = True
    keep_flag = "label_field"


@dataclass(frozen=True)
class ReadSettings:
    """How the flags say that files are to be read."""

    fields: Fields = Fields()
    encoding: str = "utf-8"
    text_unit: TextUnit = "line"  # What one record of a plain text file is.
    keep_line_breaks: bool = False
    whole_rows: bool = False  # If True, `record` is filled in, and empty texts are records too.
    # Which of "text", "time" and "author" the dataset named in an earlier run, and no flag names
    # now. A file that lacks such a column is read by the usual names, and is not refused.
    remembered: tuple[str, ...] = ()
    # A reader calls this with the names of the columns and its `Columns`, once it has chosen them.
    on_columns: Callable[[Sequence[str], Any], None] | None = field(default=None, repr=False)

    @property
    def by_line(self) -> bool:
        """True if each line of a plain text file is one post."""
        return self.text_unit == "line" and not self.keep_line_breaks


class Post(NamedTuple):
    """A record that holds a text to be used."""

    position: int  # The line where the record starts, its row or its place in an array, from 1.
    id: str | None  # The id that the input gives it, if any. See `post_id`.
    text: str
    language: str | None = None  # The input's language tags, joined by commas.
    created_at: int | None = None  # Microseconds since 1970, UTC.
    author: str | None = None  # The account's lasting id, else its name.
    handle: str | None = None  # The account's name, where `author` is an id.
    repost_of: str | None = None  # The id of the post that this one retweets or boosts.
    fields: tuple[str, ...] | None = None  # The values of `Fields.keep`.
    repair: str | None = None  # Which tool's escapes were undone in the text.
    record: dict[str, Any] | None = None  # Its row's cells by name, or its JSON object.
    # When this version was written, in microseconds since 1970. It is None for a first version.
    # Of the posts with one id, the version with the highest value counts. So it is set only
    # where no other post can have that id.
    edited_at: int | None = None
    replaces: tuple[str, ...] | None = None  # Earlier versions' ids, where an edit gets a new id.
    # Tags that come from a setting of the author's app, and so may not be the text's language.
    language_hint: str | None = None


class Reject(NamedTuple):
    """A record that is no post."""

    position: int
    reason: str  # "unreadable", "too_large", "delete_notice", "not_a_post", …
    text: str  # The raw record, as far as it can be shown.
    detail: str = ""  # The likely cause and the way to mend it, in words for the user.
    id: str | None = None  # The post that a `delete_notice` deletes.
    author: str | None = None  # The account that a `delete_notice` deletes.
    record: dict[str, Any] | None = None
    code: str | None = None  # One of the codes below, where a caller needs more than the reason.
    flag: str | None = None  # The option that would mend it.


# The hot loops use this, because Post(...) runs Python code and takes twice as long.
post_from_tuple = partial(tuple.__new__, Post)


def bare_post(
    position: int, id: str | None, text: str, language: str | None = None, repair: str | None = None
) -> Post:
    """Quickly makes the commonest kind of post, which has no time, author or kept field."""
    return post_from_tuple(
        (position, id, text, language, None, None, None, None, None, repair, None, None, None, None)
    )


MAX_RECORD_CHARACTERS = 64_000_000
MAX_MESSAGE_BYTES = 7_000_000  # This is the most that Dataflow takes from Pub/Sub.


# The codes of errors and rejects, for callers that must tell one from another.
NO_SUCH_COLUMN = "no_such_column"  # No column, or more than one, has the name that `flag` gave.
UNCLEAR_TEXT_COLUMN = "unclear_text_column"
WRONG_ENCODING = "wrong_encoding"
UNCLEAR_DATE_ORDER = "unclear_date_order"
SKIPPED_SHEET = "skipped_sheet"  # The reject stands for a whole sheet that has no text column.
NO_FILES = "no_files"


class FormatError(Exception):
    """A fault in a file or a record. A caller that knows the file's name reports it to the user."""

    def __init__(self, problem: str, *, code: str | None = None, flag: str | None = None) -> None:
        super().__init__(problem)
        self.code = code
        self.flag = flag

    def in_file(self, path: str) -> "InputError":
        """Returns the error for the user, with the file's path before the problem."""
        return InputError(path, str(self), self.code, self.flag)


class InputError(UserError):
    """A fault in the content of the file at `path`."""

    def __init__(
        self, path: str, problem: str, code: str | None = None, flag: str | None = None
    ) -> None:
        super().__init__(f"{path}: {problem}.", code=code, flag=flag)
        self.path = path
        self.problem = problem

    def __reduce__(self) -> tuple[Any, ...]:
        return InputError, (self.path, self.problem, self.code, self.flag)

    def message_within(self, path: str) -> str:
        """Returns the message without `path`. A member of the archive at `path` keeps its name."""
        member = self.path.removeprefix(path).lstrip("/")
        return f"{member}: {self.problem}." if member else f"{self.problem}."


# Code raises these when a value has an unforeseen shape. A storage fault is none of them.
SHAPE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def replace_undecodable(raw: str) -> str:
    """Returns the text with U+FFFD for each undecodable byte, so that it is valid Unicode."""
    return _SURROGATE.sub("\ufffd", raw)


def without_surrogates(text: str) -> str:
    """Drops the half emoji that is left where a tweet was cut between two JSON escapes."""
    return text if is_decoded(text) else _SURROGATE.sub("", text)


def is_decoded(raw: str) -> bool:
    """True if every byte was valid. `streams.decode` marks the others as surrogates."""
    try:
        raw.encode()
    except UnicodeEncodeError:
        return False
    return True


def damaged(position: int, raw: str, detail: str) -> Reject:
    """Returns the reject for a damaged record, which has no text if it may be private."""
    return Reject(position, "unreadable", text_of_broken(replace_undecodable(raw)), detail)


def undecodable(position: int, raw: str, encoding: str) -> Reject:
    detail = f"not valid {encoding}; name the file's encoding, as in --encoding=cp1252 or utf-16"
    return damaged(position, raw, detail)._replace(code=WRONG_ENCODING, flag="encoding")


def is_undecodable(reject: Reject) -> bool:
    return reject.code == WRONG_ENCODING


def position_id(file_name: str, position: int) -> str:
    """Returns the id of a post that has none. `file_name` is the file's name below the input."""
    return f"{file_name}:{position}"


def post_id(file_name: str, record: Post | Reject) -> str:
    """Returns a post's own id, else its `position_id`, which is also the id of any reject."""
    own_id = record.id if isinstance(record, Post) else None
    return own_id or position_id(file_name, record.position)


def text_to_digest(record: Post | Reject) -> str:
    """Returns what stands for a record in the digests that datasets store. It must not change."""
    if record.text:
        return record.text
    if isinstance(record, Post):
        tagged = record._replace(language=record.language or record.language_hint)
        return repr(tagged[1:_DIGESTED_FIELDS])
    return repr((record.reason, "", record.detail, record.id, record.author, record.record))


def not_public(position: int = 0) -> Reject:
    return Reject(position, "not_public", "")


def too_large(position: int, raw: str, limit: str = "") -> Reject:
    limit = limit or f"{MAX_RECORD_CHARACTERS:,} characters"
    return damaged(position, raw[:1000], f"over the limit of {limit}")._replace(reason="too_large")
