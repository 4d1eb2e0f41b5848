"""Reading from bytes, for the tests in this folder."""

import io
import json
from datetime import UTC, datetime, timedelta

import openpyxl
import pyarrow
import pyarrow.parquet

from beam_pipelines.core.reading.posts import NO_FIELD, Fields, LabelFields, Post, ReadSettings
from beam_pipelines.core.reading.read_posts import read_posts


def read(data, name="posts", byte_range=None, text_field=None, fields=None, **settings):
    data = data.encode() if isinstance(data, str) else data
    settings = ReadSettings(fields or Fields(text_field), **settings)
    return list(read_posts(io.BytesIO(data), name, settings, byte_range))


def texts(data, name="posts", **settings):
    """Each post's text, and each reject's reason in angle brackets."""
    records = read(data, name, **settings)
    return [r.text if isinstance(r, Post) else f"<{r.reason}>" for r in records]


def labelled(data, name, columns):
    """The records, with each post's cells in the label columns as its `fields`."""
    return read(data, name, fields=LabelFields(None, NO_FIELD, NO_FIELD, tuple(columns)))


def json_lines(*values):
    return "".join(json.dumps(value) + "\n" for value in values)


def micros(*parts):
    return (datetime(*parts, tzinfo=UTC) - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta.resolution


def workbook(*sheets):
    book = openpyxl.Workbook(write_only=True)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(data := io.BytesIO())
    return data.getvalue()


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), data := io.BytesIO(), row_group_size=2)
    return data.getvalue()
