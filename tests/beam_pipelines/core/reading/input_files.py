"""Folders and archives from their contents, and a dataset that is only its record of inputs."""

import io
import json
import tarfile
import zipfile
from types import SimpleNamespace

from beam_pipelines.core.dataset.inputs.known_inputs import KnownInputs
from beam_pipelines.core.reading.find_files import find_files
from beam_pipelines.core.reading.posts import Post, ReadSettings


def as_bytes(content):
    return content if isinstance(content, bytes) else content.encode()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(as_bytes(content))
    return folder


def zip_of(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


def tar_of(files, compression="gz", links=()):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(as_bytes(content))
            archive.addfile(info, io.BytesIO(as_bytes(content)))
        for name, target in links:
            info = tarfile.TarInfo(name)
            info.type, info.linkname = tarfile.SYMTYPE, target
            archive.addfile(info)
    return packed.getvalue()


def posts_in(path):
    return [
        (file.name, record)
        for file in find_files(str(path)).files
        for record in file.posts(ReadSettings())
        if isinstance(record, Post)
    ]


class Collection:
    """Takes inputs as an append does, and drops no duplicates."""

    def __init__(self, sources=()):
        self.sources, self.posts = {each["path"]: each for each in sources}, {}
        self.settings, self.commit = SimpleNamespace(dedup="none"), 0

    def add(self, path, **settings):
        """The texts that it gained."""
        known, texts = KnownInputs(ReadSettings(**settings), self), []
        readings, self.skipped, entries = known.plan_all(find_files(str(path)).files)
        for reading in readings:
            if half := reading.half_written:
                del self.posts[f"{half.path}:{half.position}"]
            for record in reading.records():
                if isinstance(record, Post):
                    id = f"{reading.progress.path}:{record.position}"
                    assert id not in self.posts
                    self.posts[id] = record.text
                    texts.append(record.text)
            entries.append(reading.reached().to_entry())
        self.sources = self.sources | {
            each["path"]: json.loads(json.dumps(each)) for each in entries
        }
        return texts
