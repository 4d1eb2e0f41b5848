"""Which column of a table, or key of an object, holds the text, the id, the time and so on."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from beam_pipelines.core.reading.posts import (
    NO_FIELD,
    NO_SUCH_COLUMN,
    UNCLEAR_TEXT_COLUMN,
    Fields,
    FormatError,
    showable,
)

# Best first. Two columns of the same rank are ambiguous.
_TEXT_NAMES = (
    "fulltext rawcontent extendedtweetfulltext tweetfulltext textraw textoriginal",
    "text texts tweet tweets tweettext content body message testo texto texte "
    "正文 微博正文 微博内容 评论内容 内容 文本",
    "post posts posttext comment comments sentence caption review selftext contents document "
    "messaggio contenuto commento frase videodescription videodesc 评论",
)
_RANKS = {name: rank for rank, names in enumerate(_TEXT_NAMES) for name in names.split()}
FULL_TEXT, USUAL, RARER, COMPOUND = range(4)
_LAST_WORDS = {"text", "tweet", "tweets", "content", "body", "message", "testo"}
_OTHER_WORDS = {"id", "url", "link", "is", "has", "alt", "spoiler", "quoted", "user", "data"}

# The first of each that a table has.
ID_NAMES = (
    *("idstr", "tweetid", "idtweet", "statusid", "id", "postid", "messageid", "uri"),
    *("微博id", "mid", "commentid", "评论id", "cid"),
)
_LANGUAGE_NAMES = ("lang", "language", "lingua", "langs", "textlanguage")
_TIME_NAMES = (
    "createdat createdutc tweetcreatedat tweetcreated created createtime "
    "createtimeiso createtimestamp createdtime createddate creationtime "
    "creationdate publishedat published publishtime postedat timestamp "
    "timestampms datetime dataora timeparsed takenat tweettime tweetdate posttime "
    "postdate date data fecha datum 完整日期 发布时间 评论时间 日期 时间 time"
)
_AUTHOR_ID_NAMES = (
    "authoridstr authorid useridstr userid accountid authordid authorfullname authorchannelid "
    "authormetaid ownerid fromid did uid 用户id"
)
_AUTHOR_NAMES = (
    "screenname userscreenname authorusername userusername authorhandle authoruniqueid handle "
    "username author user authorname authordisplayname authormetaname ownerusername nickname "
    "account autore utente autor 用户昵称 用户名 昵称"
)
_REPOST_NAMES = (
    "referencedtweetsretweetedid retweetedstatusidstr retweetedstatusid retweetstatusid "
    "retweetedtweetid retweettweetid retweetid repostof"
)
_REDDIT_NAMES = frozenset({"subreddit", "selftext", "upvoteratio", "numcomments", "commsnum"})
_AUDIENCE_NAMES = ("visibility", "subreddittype")
_LOCK_NAMES = ("userprotected", "authorprotected")
OTHER_NAMES = frozenset(
    (*ID_NAMES, *_LANGUAGE_NAMES, *f"{_TIME_NAMES} {_AUTHOR_ID_NAMES} {_AUTHOR_NAMES}".split())
)

# The columns of a list of posts or of authors to remove. They are plain names, best first.
ID_LIST_NAMES = (*ID_NAMES, "ids", "tweetids", "postids")
AUTHOR_LIST_NAMES = (
    *("authorid", "useridstr", "userid", "did", "author", "authors", "user", "users"),
    *("username", "screenname", "handle", "account", "autore", "utente"),
)

# The keys inside a JSON object that describes an account. They are spelt exactly, best first.
ACCOUNT_ID_KEYS = ("id_str", "idstr", "did", "id", "rest_id", "uid", "pk")
ACCOUNT_NAME_KEYS = (
    *("screen_name", "username", "userName", "handle", "uniqueId", "unique_id"),
    *("name", "nickname"),
)
ACCOUNT_PRIVACY_KEYS = ("protected", "is_private", "privateAccount")

# The keys by which a post and its author are recognized in JSON that could not be parsed.
POST_ID_KEYS = ("id", "id_str", "tweet_id")
ACCOUNT_KEYS = (
    *("screen_name", "username", "acct", "handle", "did"),
    *("author", "author_id", "user_id", "user_id_str"),
)
ACCOUNT_OBJECT_KEYS = ("user", "author", "account")  # Their value is an object with an id.


class Header(NamedTuple):
    """The columns of a table, as the start of its files shows them. Plain text has none."""

    names: tuple[str, ...] = ()  # A column without a name has its number, from 1.
    has_text: bool = True  # Whether it is clear which column holds the text.
    possible_names: tuple[str, ...] = ()  # The words of a first row that may be a header or a post.

    def has(self, column: str) -> bool:
        """True if a flag can give this name or number."""
        try:
            index_of(self.names, column)
        except FormatError:
            return False
        return True


class Details(NamedTuple):
    """What a table says beside texts, ids and languages. Indexes are from 0."""

    keep: tuple[int, ...] = ()
    time: int | None = None
    author: int | None = None  # An id, where the table has a name too.
    handle: int | None = None
    repost_of: int | None = None
    time_of_day: int | None = None  # Where `time` is only a date.
    title: int | None = None
    audience: int | None = None
    locked: int | None = None  # Whether the account is protected.
    time_name: str = ""
    is_reddit: bool = False
    is_twarc: bool = False
    is_takeout: bool = False


class Columns(NamedTuple):
    """Indexes from 0."""

    text: int
    short_text: int | None = None  # Stands in where `text` is a full-text column that is empty.
    id: int | None = None
    language: int | None = None
    details: Details | None = None

    def used(self) -> list[int]:
        keep, *others = self.details or Details()
        return sorted({i for i in (*self[:4], *keep, *others) if type(i) is int})


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """` Tweet Text (raw)` and `tweet_text` are the same name."""
    name = re.sub(r"(?<=.)\([^()]*\)", "", unicodedata.normalize("NFKC", name[:1000]))
    return re.sub(r"[\W_]", "", name.casefold())


def text_rank(name: str) -> int | None:
    """How surely a column of this name holds the text; lower is surer."""
    return _text_rank(name) if len(name) <= 60 else None


@lru_cache(maxsize=4096)
def _text_rank(name: str) -> int | None:
    rank = _RANKS.get(plain_name(name))
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    if rank is None and len(words) == 2 and words[1] in _LAST_WORDS:
        return None if words[0] in _OTHER_WORDS else COMPOUND
    return rank


def named(names: Sequence[str], wanted: str) -> list[int]:
    exact = [index for index, name in enumerate(names) if name == wanted]
    plain = plain_name(wanted)
    return exact or [i for i, name in enumerate(names) if plain and plain_name(name) == plain]


def index_of(names: Sequence[str], wanted: str, flag: str | None = None) -> int:
    """The column with this name, else with this number, from 1."""
    found = named(names, wanted)
    if len(found) == 1:
        return found[0]
    if wanted.isdecimal() and len(wanted) < 9 and 1 <= int(wanted) <= len(names):
        return int(wanted) - 1
    problem = "several columns are" if found else "no column is"
    raise FormatError(
        f"{problem} called {wanted!r}; use a name or number from: {listing(names)}",
        code=NO_SUCH_COLUMN,
        flag=flag,
    )


def unique_names(names: Sequence[str]) -> list[str]:
    """Returns the names, with the column's number added to each that an earlier column has."""
    unique: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        while name in unique:
            name = f"{name}_{number}"
        unique[name] = None
    return list(unique)


def has_text_column(names: Sequence[str], wordless: frozenset[int], text: str | None) -> bool:
    """True if `text` names one of these columns, or if it is None and the usual names find one."""
    try:
        find_columns(tuple(names), wordless, Fields(text, NO_FIELD, NO_FIELD))
    except FormatError:
        return False
    return True


@lru_cache(maxsize=256)
def find_columns(names: tuple[str, ...], wordless: frozenset[int], fields: Fields) -> Columns:
    """`wordless` columns hold numbers or the like, so that `tweets` there is a count."""
    keep = tuple(index_of(names, name, fields.keep_flag) for name in fields.keep)
    if fields.text is not None:
        text, short_text = index_of(names, fields.text, "text_field"), None
    else:
        text, short_text = _text_columns(names, wordless, keep if fields.are_labels else ())
    plain = [plain_name(name) for name in names]
    reply = re.match("comment|reply|评论|", plain[text])[0]  # type: ignore[index]

    def first(*usual: str) -> int | None:
        found = (plain.index(name) for name in usual if name in plain)
        return next((index for index in found if index != text), None)

    def own(usual: str) -> int | None:
        """In a table of comments, `comment_date` comes before `date`, which may be the post's."""
        listed = usual.split()
        if not reply:
            return first(*listed)
        others = (name for name in listed if not name.startswith(("post", "tweet")))
        return first(*(reply + name for name in listed), *others)

    def chosen(name: str | None, usual: str, flag: str) -> int | None:
        if not name:
            return own(usual)
        return None if name == NO_FIELD else index_of(names, name, flag)

    time = chosen(fields.time_column, _TIME_NAMES, "time_field")
    time_name = "" if time is None else plain[time]
    is_reddit = not _REDDIT_NAMES.isdisjoint(plain)
    is_comment = reply or not {"parentid", "linkid", "commentid"}.isdisjoint(plain)
    is_twarc = {"conversationid", "authorid"} <= {*plain} or "twarcversion" in plain
    details = Details(
        keep,
        time,
        author=chosen(fields.author, _AUTHOR_ID_NAMES, "author_field"),
        handle=None if fields.author else own(_AUTHOR_NAMES),
        repost_of=first(*_REPOST_NAMES.split()),
        time_of_day=first("time", "ora", "hora")
        if time_name in ("date", "data", "fecha")
        else None,
        title=first("title") if is_reddit and fields.text is None and not is_comment else None,
        audience=first(*_AUDIENCE_NAMES),
        locked=first(*_LOCK_NAMES, *["protected"] * ("screenname" in plain)),
        time_name=time_name,
        is_reddit=is_reddit,
        is_twarc=is_twarc,
        is_takeout="commentcreatetimestamp" in plain,
    )
    id = first(*_own_id_names(plain, plain[text], reply))
    return Columns(
        text, short_text, id, first(*_LANGUAGE_NAMES), None if details == Details() else details
    )


def _text_columns(
    names: Sequence[str], wordless: frozenset[int], labels: tuple[int, ...]
) -> tuple[int, int | None]:
    plain = [plain_name(name) for name in names]
    free = [
        index
        for index, name in enumerate(plain)
        if index not in labels and (index not in wordless or name == "text")
    ]
    ranks = {index: rank for index in free if (rank := text_rank(names[index])) is not None}
    if not ranks:  # A video's text is its description. Elsewhere that is more likely an account's.
        of_video = any(name.startswith(("video", "aweme", "play")) for name in plain)
        last: tuple[str, ...] = ("desc", "description") if of_video else ("desc",)
        last = ("title",) if "subreddit" in plain else last
        ranks = {index: COMPOUND for index in free if plain[index] in last}
    best = [index for index, rank in ranks.items() if rank == min(ranks.values())]
    if len(best) != 1:
        raise unclear_text_column(names)
    if ranks[best[0]] != FULL_TEXT:
        return best[0], None
    return best[0], next((index for index, rank in ranks.items() if rank == USUAL), None)


def _own_id_names(plain: Sequence[str], text: str, reply: str) -> tuple[str, ...]:
    """A comment's row names the post or video that it answers too, which is not its own id."""
    if reply:
        return reply + "id", "idstr", "id", "commentid", "cid"
    if not text.startswith(("post", "tweet", "微博")):
        if "desc" in text:
            return "idstr", "id", "videoid", "awemeid", "noteid", *ID_NAMES
        if "commentid" in plain or "评论id" in plain:
            return "idstr", "id", "commentid", "评论id"
    return ID_NAMES


def unclear_text_column(names: Sequence[str]) -> FormatError:
    return FormatError(
        f"cannot tell which column holds the text; give --text_field one of: {listing(names)}",
        code=UNCLEAR_TEXT_COLUMN,
        flag="text_field",
    )


def listing(names: Sequence[str]) -> str:
    shown = [f"{n} {showable(name.strip()[:40])!r}" for n, name in enumerate(names[:60], 1)]
    return ", ".join(shown) + (", …" if len(names) > 60 else "")
