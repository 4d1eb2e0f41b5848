"""Finds the posts in a parsed JSON value: a platform's payload, a page of results, or a record.

A "plain" record is an object of no known platform, which is read by the names of its keys, as a
table's row is.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from beam_pipelines.core.reading import platforms
from beam_pipelines.core.reading.annotations import with_fields_on_top
from beam_pipelines.core.reading.cells import as_account, as_id, as_text
from beam_pipelines.core.reading.columns import (
    FULL_TEXT,
    ID_NAMES,
    USUAL,
    Columns,
    added_columns,
    find_columns,
    index_of,
    indexes_named,
    is_own_table,
    plain_name,
    text_rank,
)
from beam_pipelines.core.reading.formats.rows import row_to_post
from beam_pipelines.core.reading.platforms.common import Payload, PlatformReader
from beam_pipelines.core.reading.posts import (
    NO_FIELD,
    SHAPE_ERRORS,
    Fields,
    FormatError,
    Post,
    ReadSettings,
    Reject,
    damaged,
    is_decoded,
    post_from_tuple,
    replace_undecodable,
    without_surrogates,
)
from beam_pipelines.core.reading.times import TimeReader
from beam_pipelines.core.reading.unparsed import text_of_whole

# APIs and exports put a post, or a list of them, under these keys.
_PAGE_KEYS = frozenset({"data", "tweets", "statuses", "posts", "results"})
_WRAPPER_KEYS = (
    *sorted(_PAGE_KEYS),
    *("tweet", "post", "feed", "items", "records", "rows", "messages", "orderedItems", "object"),
    *("comments", "videos", "itemList", "aweme_list", "mblog", "cards"),
)
_MAX_WRAPPING = 8


class PayloadReader:
    """Reads the JSON values of one file or message.

    If the file is known to be a part of some platform's export, `platform` reads every value.
    """

    def __init__(
        self, settings: ReadSettings, clock: TimeReader, platform: PlatformReader | None = None
    ) -> None:
        self.fields = fields = settings.fields
        self.clock, self._platform, self._whole_rows = clock, platform, settings.whole_rows
        self._on_columns = settings.on_columns
        self._time, self._author = (
            None if name == NO_FIELD else name for name in (fields.time_column, fields.author)
        )
        # Flags may name paths of keys, so they are looked up once the usual names have been.
        self._named_keys = [key for key in (*fields.keep, self._time, self._author) if key]
        self._usual_fields = Fields(
            fields.text, fields.time_column and NO_FIELD, fields.author and NO_FIELD
        )
        # What was wrong with the first value that was neither a post nor a known notice.
        self.first_problem: FormatError | None = None
        # The named keys that no post has had so far, each with the error that says so.
        self.missing_keys: dict[str, FormatError | None] = dict.fromkeys(self._named_keys)

    def read(self, value: object, position: int) -> list[Post | Reject]:
        """Returns the records in one value, all with this position. It never raises."""
        try:
            if isinstance(value, str) and not self.fields.are_labels:
                value = {self.fields.text or "text": value}
            return [_without_surrogates_in(record) for record in self._read(value, position, 0)]
        except SHAPE_ERRORS as error:
            problem = f"a record of an unexpected shape ({type(error).__name__})"
            return [damaged(position, _raw_json(value), problem)]

    def plain_columns(self, names: tuple[str, ...]) -> Columns | None:
        """Returns the columns of any object with these keys, or None.

        None means that the keys alone do not settle what the record is.
        """
        is_plain = platforms.KEYS.isdisjoint(names) and _PAGE_KEYS.isdisjoint(names)
        needs_each_record = self._named_keys or self._whole_rows or self._on_columns
        if self._platform or needs_each_record or not is_plain:
            return None
        try:
            return self._columns(names, frozenset())
        except FormatError:
            return None

    def _read(self, value: Any, position: int, depth: int) -> Iterator[Post | Reject]:
        if depth < _MAX_WRAPPING and _is_object_list(value):
            for item in value:
                yield from self._read(item, position, depth + 1)
        elif not isinstance(value, dict):
            problem = FormatError("a record is not a JSON object")
            yield self._reject(position, "not_a_post", value, problem)
        elif found := (self._platform or platforms.read)(value):
            for record, source in found:
                if record is None:
                    yield from self._read(source, position, depth + 1)
                elif isinstance(record, Reject):
                    raw = text_of_whole(_raw_json(source)) if source else ""
                    yield self._with_cells(record._replace(position=position, text=raw), source)
                else:
                    post = post_from_tuple((position, *record[1:]))
                    post = self._with_chosen_text(post, source)
                    record = self._with_named_keys(post, source, is_platform=True)
                    yield self._with_cells(record, source)
        else:
            yield from self._read_plain(value, position, depth)

    def _read_plain(self, payload: Payload, position: int, depth: int) -> Iterator[Post | Reject]:
        if "." not in (self.fields.text or ""):  # A dotted path leads into the record as it is.
            payload = with_fields_on_top(payload)
        try:
            values, columns = self._as_row(payload)
        except FormatError as error:
            if depth < _MAX_WRAPPING and (inner := _wrapped_value(payload)) is not None:
                yield from self._read(inner, position, depth + 1)
            else:
                has_text = any(text_rank(key) is not None and payload[key] for key in payload)
                reason = "unreadable" if has_text else "not_a_post"
                yield self._reject(position, reason, payload, error)
            return
        post = row_to_post(position, values, columns, self.clock)
        if isinstance(post, Post):
            post = self._with_named_keys(post, payload)
        yield self._with_cells(post, payload)

    def _as_row(self, payload: Payload) -> tuple[list[Any], Columns]:
        """Returns a plain record's values and their columns, or raises FormatError."""
        if _is_page(payload):
            raise FormatError("not a post")
        field, names, values = self.fields.text, tuple(payload), list(payload.values())
        if field and "." in field and not indexes_named(names, field):
            names, values = (*names, field), [*values, _value_at(payload, field)]
        wordless = frozenset(i for i, value in enumerate(values) if not _may_be_text(value))
        columns = self._columns(names, wordless)
        for index in (columns.text, columns.short_text):
            if index is not None:
                values[index] = _as_text_cell(values[index], names[index])
        if self._on_columns:
            self._on_columns(names, columns)
        return values, columns

    def _columns(self, names: tuple[str, ...], wordless: frozenset[int]) -> Columns:
        fields = self._usual_fields
        if self.fields.are_labels:
            fields = replace(self.fields, keep=tuple(k for k in self.fields.keep if k in names))
        columns = find_columns(names, wordless | keys_behind_text(names), fields)
        if columns.metadata and columns.metadata.is_twarc:  # Only its tables have escapes.
            return columns._replace(metadata=columns.metadata._replace(is_twarc=False))
        return columns

    def _with_chosen_text(self, post: Post, source: Payload) -> Post:
        """Gives a platform's post the text that --text_field names."""
        # --text_field=text must not bring the truncated text back, and a field that these
        # payloads lack is meant for the run's other files.
        field = self.fields.text
        if "skipped" in source and is_own_table(tuple(source)):
            post = _as_labelled(post, source)
        if field is None or field.isdecimal() or _names_the_text(field):
            return post
        try:
            return post._replace(text=_as_text_cell(_value_at(source, field), field))
        except FormatError:
            return post

    def _with_named_keys(self, post: Post, source: Payload, is_platform: bool = False) -> Post:
        """Fills in the time, the author and the kept values that flags name."""
        found: dict[str | None, Any] = {}
        for key in self._named_keys:
            try:
                is_text = is_platform and _names_the_text(key) and not self.fields.are_labels
                found[key] = post.text if is_text else _value_at(source, key)
            except FormatError as error:
                error.flag = self._flag_that_names(key)
                if key in self.missing_keys and (key in self.fields.keep or not is_platform):
                    self.missing_keys[key] = self.missing_keys[key] or error
                    continue
            self.missing_keys.pop(key, None)
        if self.fields.keep:
            post = post._replace(fields=tuple(as_text(found.get(key)) for key in self.fields.keep))
        if self._time in found or self.fields.time_column == NO_FIELD:
            post = post._replace(created_at=self.clock.read(found.get(self._time), ""))
        if self._author in found or self.fields.author == NO_FIELD:
            account = as_account(found.get(self._author))
            post = post._replace(author=account.author, handle=account.handle)
        return post

    def _flag_that_names(self, key: str) -> str:
        if key in self.fields.keep:
            return self.fields.keep_flag
        return "time_field" if key == self._time else "author_field"

    def _reject(self, position: int, reason: str, value: object, problem: FormatError) -> Reject:
        self.first_problem = self.first_problem or problem
        raw = text_of_whole(_raw_json(value))
        reject = Reject(position, reason, raw, str(problem), code=problem.code, flag=problem.flag)
        return self._with_cells(reject, value)

    def _with_cells(self, record: Any, source: object) -> Any:
        """Gives a record its JSON object, if whole rows are wanted."""
        if not (self._whole_rows and source and isinstance(source, dict)):
            return record
        row = json.loads(without_surrogates(json.dumps(source, ensure_ascii=False)))
        return record._replace(record=row)


@lru_cache(maxsize=256)
def keys_behind_text(names: tuple[str, ...]) -> frozenset[int]:
    """Returns the keys, such as `body`, that give way to one called `text`.

    Prodigy and other tools put the text that they show there, and keep their source's keys.
    """
    others = (i for i, name in enumerate(names) if name != "text" and text_rank(name) == USUAL)
    return frozenset(others if "text" in names else ())


def _as_labelled(post: Post, row: Payload) -> Post:
    """Gives a payload in a labelled table the text and the id that it was labelled under."""
    values = [*row.values()]
    text, id = (None if index is None else values[index] for index in added_columns(tuple(row)))
    return post._replace(text=as_text(text) or post.text, id=as_id(id) or post.id)


def _names_the_text(field: str) -> bool:
    return text_rank(field) in (FULL_TEXT, USUAL)


def _may_be_text(value: object) -> bool:
    return value is None or isinstance(value, str) or value != value  # pandas writes NaN.


def _is_object_list(value: object) -> bool:
    return isinstance(value, list) and (not value or any(isinstance(v, dict) for v in value))


def _is_page(payload: Payload) -> bool:
    """True for a page such as `{"message": "ok", "data": [posts]}`, which is no post itself."""
    lists = (items for items in map(payload.get, _PAGE_KEYS) if isinstance(items, list))
    cells = (cell for items in lists for v in items if isinstance(v, dict) for cell in v.items())
    holds_posts = any(text_rank(key) is not None or isinstance(v, dict) for key, v in cells)
    return holds_posts and not any(plain_name(key) in ID_NAMES for key in payload)


def _wrapped_value(payload: Payload) -> object:
    """Returns what an object without text holds under a usual key or its only key."""
    keys = payload if len(payload) == 1 else _WRAPPER_KEYS
    for value in map(payload.get, keys):
        if isinstance(value, dict) or _is_object_list(value):
            return value
    return None


def _value_at(payload: Payload, field: str) -> Any:
    """Returns the value of a key, or of a dotted path of keys."""
    if field in payload:
        return payload[field]
    names = tuple(payload)
    outer, dot, rest = field.partition(".")
    if dot and not indexes_named(names, field):
        inner = payload[names[index_of(names, outer)]]
        if isinstance(inner, dict):
            return _value_at(inner, rest)
    return payload[names[index_of(names, field)]]


def _as_text_cell(value: object, name: str) -> str:
    if isinstance(value, dict | list):
        raise FormatError(
            f"{replace_undecodable(name)!r} holds a list or an object, not text; save one object "
            "for each post, or name a key inside it, as in --text_field=outer.inner"
        )
    return as_text(value)


def _without_surrogates_in(record: Any) -> Any:
    """Returns a record, or a value of one, without the half emoji JSON can spell."""
    if type(record) is tuple:
        return tuple(map(without_surrogates, record))
    is_post = type(record) is Post and record.fields is None and record.replaces is None
    if is_post and is_decoded("".join([value for value in record if type(value) is str])):
        return record  # This holds for nearly every post, and is quicker than building it again.
    if isinstance(record, tuple):
        return type(record)(*(value and _without_surrogates_in(value) for value in record))
    return without_surrogates(record) if type(record) is str else record


def _raw_json(value: object) -> str:
    try:
        return replace_undecodable(json.dumps(value, ensure_ascii=False, separators=(",", ":")))
    except RecursionError:
        return "(nested too deeply to show)"
