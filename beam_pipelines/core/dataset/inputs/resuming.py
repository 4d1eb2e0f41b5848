"""Finds where the new records begin in a file that has grown."""

import contextlib
from dataclasses import replace
from itertools import islice

from beam_pipelines.core.dataset.inputs.progress import Progress, Reading, digest_of
from beam_pipelines.core.reading.content import Extent
from beam_pipelines.core.reading.posts import Post, Reject
from beam_pipelines.errors import UserError

_EARLIER_KEPT = 3  # Besides the first.


def after_bytes(new: Reading, old: Progress, shared: Extent) -> Reading:
    """The file begins with the very bytes that `old` was read from."""
    if shared.size == new.progress.extent.size:
        return _from(new, old, old)
    is_alike = old.encoding == new.progress.encoding and not old.unfinished
    if is_alike and _has_lines(new):
        return _after_lines(new, old, shared)
    last, _ = _record_at(new, old)
    if not last or old.ends_with(last):
        return _from(new, old, old)
    return replace(_from(new, old, old.without_last()), half_written=_if_replaced(old, last))


def after_records(new: Reading, old: Progress) -> tuple[Reading, bool] | None:
    """For a file that is written anew with more records, as a workbook or a JSON array is.

    Also says whether the last of the old records is as it was. None if it begins otherwise.
    """
    last, before = _record_at(new, old)
    if not last or before != old.digests[0]:
        return None
    if old.ends_with(last):
        return _from(new, old, old), True
    return (_from(new, old, old.without_last()), False) if old.records > 1 else None


def _has_lines(new: Reading) -> bool:
    with contextlib.suppress(UserError):  # Reading will raise it.
        return new.file.is_splittable(new.settings)
    return False


def _after_lines(new: Reading, old: Progress, shared: Extent) -> Reading:
    start, lines = shared.line_start, shared.lines
    if start == shared.size:
        return replace(_from(new, old, old), start=start, lines_before=lines)
    again = list(new.file.posts(new.settings, (start, start + 1)))
    if again and old.ends_with(again[-1]):
        return replace(_from(new, old, old), start=shared.size, lines_before=lines + 1)
    was_record = old.position > lines
    reading = _from(new, old, old.without_last() if was_record else old)
    half = _if_replaced(old, again[0]) if was_record and again else None
    return replace(reading, start=start, lines_before=lines, half_written=half)


def _if_replaced(old: Progress, now: Post | Reject) -> Progress | None:
    return old if old.last_id is not None and isinstance(now, Post) else None


def _record_at(new: Reading, old: Progress) -> tuple[Post | Reject | None, int]:
    """What now stands where the last of the old records did, and the digest of those before."""
    settings, digest = replace(new.settings, encoding=old.encoding or new.settings.encoding), 0
    with contextlib.suppress(UserError):
        for count, record in enumerate(islice(new.file.posts(settings), old.records), 1):
            if count == old.records:
                return record, digest
            digest = digest_of(record, digest)
    return None, digest


def _from(new: Reading, old: Progress, taken: Progress) -> Reading:
    """`taken` is `old`, less a last record that is to be read again."""
    now, earlier, others = new.progress, old.earlier, dict(old.other_encodings)
    if old.heads and not old.unfinished and old.extent.size != now.extent.size:
        earlier = (*earlier, replace(old, earlier=(), place="", stamp=""))
        earlier = (earlier[0], *earlier[1:][-_EARLIER_KEPT:])
    others[old.encoding or now.encoding] = [taken.records, old.extent.size]
    records = others.pop(now.encoding, [0])[0]
    progress = replace(
        now,
        records=records,
        digests=taken.digests,
        position=taken.position,
        last_id=taken.last_id,
        after_commit=min(now.after_commit, old.after_commit),
        fault=old.fault if old.extent.size == now.extent.size else "",
        undecoded=old.undecoded,
        other_encodings=others,
        earlier=earlier,
    )
    return replace(new, progress=progress)
