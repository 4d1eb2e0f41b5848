"""Lists of post ids or of authors: one a line, or a table's column."""

import contextlib
import re
from collections.abc import Mapping, Sequence

from beam_pipelines.core.base.files import open_file
from beam_pipelines.core.reading.columns import ID_NAMES, plain_name
from beam_pipelines.core.reading.posts import NO_FIELD, Fields, Post, ReadSettings
from beam_pipelines.core.reading.read_posts import read_posts
from beam_pipelines.errors import UserError

_ID_COLUMNS = (*ID_NAMES, "ids", "tweetids", "postids")
_AUTHOR_COLUMNS = (
    *("authorid", "useridstr", "userid", "did", "author", "authors", "user", "users"),
    *("username", "screenname", "handle", "account", "autore", "utente"),
)
_X = r"(?:https?://)?(?:\w+\.)?(?:twitter|x)\.com"
_BLUESKY = r"(?:https?://)?bsky\.app/profile/([^/?#]+)"
_END = r"/?(?:[?#].*)?"
# People paste links, and each stands for what a payload calls that post or account.
_POST_LINKS = {
    rf"{_X}/(?:\w+|i/web)/status/(\d+).*": r"\1",
    rf"{_BLUESKY}/post/(\w+){_END}": r"at://\1/app.bsky.feed.post/\2",
}
_ACCOUNT_LINKS = {
    rf"{_X}/(\w+){_END}": r"\1",
    rf"{_BLUESKY}{_END}": r"\1",
    rf"(?:https?://(?:\w+\.)?reddit\.com)?/?u(?:ser)?/([\w-]+){_END}": r"\1",
}
_SEVERAL = re.compile(r"[,;\t](?!.*:\d+$)")  # In an id such as `a,b.txt:3` it is a file's name.
_ROUNDED = re.compile(r"\d(?:[.,]\d+)?[eE]\+\d+")


def read_ids(path: str) -> list[str]:
    return [_from_link(each, _POST_LINKS) for each in _read(path, _ID_COLUMNS, "id")]


def read_authors(path: str) -> list[str]:
    return [_from_link(each, _ACCOUNT_LINKS) for each in _read(path, _AUTHOR_COLUMNS, "author")]


def _from_link(name: str, links: Mapping[str, str]) -> str:
    for pattern, meaning in links.items() if "/" in name else ():
        if match := re.fullmatch(pattern, name):
            return match.expand(meaning)
    return name


def _read(path: str, usual: Sequence[str], example: str) -> list[str]:
    """A name that is passed over would leave a post in the dataset, so any doubt is an error."""
    names = next(filter(None, (_column(path, name) for name in usual)), None)
    if not names and not _column(path, "2"):
        names = _column(path, "1")
    if names and plain_name(names[0]) in usual:  # The header of a list that is read as text.
        del names[0]
    if not names or any(_SEVERAL.search(name) and not _ROUNDED.match(name) for name in names):
        raise UserError(f"{path} must hold one {example} a line, or a column called {example}.")
    if rounded := next(filter(_ROUNDED.fullmatch, names), None):
        raise UserError(
            f"{path}: a spreadsheet has rounded {rounded}. Export the column again, as text."
        )
    return names


def _column(path: str, name: str) -> list[str]:
    """Empty if there is no such column. A plain text file gives its lines, whatever the name."""
    records = []
    with open_file(path) as file, contextlib.suppress(UserError):
        records = list(read_posts(file, path, ReadSettings(Fields(name, NO_FIELD, NO_FIELD))))
    names = [each.text.strip().strip('"') for each in records if isinstance(each, Post)]
    if names and (fault := next((each for each in records if not isinstance(each, Post)), None)):
        raise UserError(f"{path}, record {fault.position}: {fault.detail or fault.reason}.")
    return list(filter(None, names))
