"""A path can carry its own encoding and columns, as in old.csv::encoding=cp1252."""

import pytest

from beam_pipelines.core.dataset.inputs.known_inputs import KnownInputs
from beam_pipelines.core.reading.find_files import find_files
from beam_pipelines.core.reading.open_table import open_table
from beam_pipelines.core.reading.posts import Fields, ReadSettings
from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.reading.input_files import write, zip_of


def test_each_file_is_read_by_its_own_flags(tmp_path):
    old = "n,cosa\n1,perché no\n".encode("cp1252")
    write(tmp_path, {"old.csv": old, "new.zip": zip_of({"a.csv": "text,chi\nè Forlì,eva\n"})})
    patterns = [f"{tmp_path}/old.csv", f"{tmp_path}/new.zip::encoding=::text_field="]
    files = [file for pattern in patterns for file in find_files(pattern).files]
    settings = ReadSettings(Fields("cosa"), "cp1252")
    assert [row.text for row in open_table(files, settings).rows()] == ["perché no", "è Forlì"]

    readers, _, _ = KnownInputs(settings).plan_all(files)
    assert [post.text for each in readers for post in each.records()] == ["perché no", "è Forlì"]
    assert [reader.progress.encoding for reader in readers] == ["cp1252", "utf-8"]


def test_an_unknown_encoding_is_refused_with_its_file():
    with pytest.raises(UserError, match=r"a\.csv: --encoding=klingon is not known"):
        find_files("a.csv::encoding=klingon")
