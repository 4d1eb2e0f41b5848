"""Each kind of entry in a commit's `consumed` has one type, and keeps its JSON."""

import pytest

from beam_pipelines.core.dataset import format_1
from beam_pipelines.core.dataset.sources import (
    ExcludedFile,
    FileProgress,
    JetstreamCursor,
    parse_entry,
)

FILE = {
    "path": "a.jsonl",
    "heads": "0a 1b",
    "content": "1b",
    "extent": {"size": 9, "checksum": "crc32c:0000beef", "lines": 1, "line_start": 9, "tail": "c"},
    "records": 1,
    "digests": ["0", "ff"],
    "last_id": "",
}
CURSOR = {"path": "wss://host/subscribe", "cursor": 4, "time_us": 17, "at_that_time": ["ab"]}


@pytest.mark.parametrize(
    ("entry", "kind"),
    [
        (FILE | {"earlier": [FILE]}, FileProgress),
        ({"path": "a.png", "skipped": "a picture"}, FileProgress),
        (CURSOR, JetstreamCursor),
        ({"path": "--exclude crc32c:0000beef"}, ExcludedFile),
    ],
)
def test_an_entry_is_parsed_into_its_type_and_stored_as_it_was(entry, kind):
    source = parse_entry(entry)
    assert type(source) is kind
    assert source.to_entry() == entry
    assert not format_1.is_legacy_entry(entry)
