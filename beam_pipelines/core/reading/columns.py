"""Finds which column of a table, or key of an object, holds the text, the id, the time and so on.

This module owns the usual names of those columns. A column is "wordless" if it holds numbers, dates
or the like, and so cannot be the text.
"""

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
    replace_undecodable,
)

# The plain names of text columns, by rank, best first. Two columns of one rank are ambiguous.
_TEXT_NAMES = (
    "fulltext rawcontent extendedtweetfulltext tweetfulltext textraw textoriginal",
    "text texts tweet tweets tweettext content body message testo texto texte hitsentence "
    "正文 微博正文 微博内容 评论内容 内容 文本",
    "post posts posttext comment comments sentence caption review selftext contents document "
    "messaggio contenuto commento frase videodescription videodesc 评论",
)
_RANKS = {name: rank for rank, names in enumerate(_TEXT_NAMES) for name in names.split()}
# The ranks. A compound is two words, such as `clean_text`, whose last says that it is text.
FULL_TEXT, USUAL, RARER, COMPOUND = range(4)
_COMPOUND_ENDINGS = {"text", "tweet", "tweets", "content", "body", "message", "testo"}
_NOT_TEXT_BEGINNINGS = {
    "id",
    "url",
    "link",
    "is",
    "has",
    "alt",
    "spoiler",
    "quoted",
    "user",
    "data",
}
_MAX_NAME_CHARACTERS = 60

# The plain names of the other columns. Of each list, the first that a table has is used.
ID_NAMES = (
    *("idstr", "tweetid", "idtweet", "statusid", "id", "postid", "messageid", "uri"),
    *("微博id", "mid", "commentid", "评论id", "cid"),
)
_LANGUAGE_NAMES = ("lang", "language", "lingua", "langs", "textlanguage")
_TIME_NAMES = (
    "createdat createdatutc createdutc tweetcreatedat tweetcreated postcreated created createtime "
    "createtimeiso createtimestamp createdtime createddate creationtime "
    "creationdate publishedat published publishtime postedat timestamp "
    "timestampms timestamputc datetime datetimeutc dateutc dataora timeparsed takenat "
    "tweettime tweetdate posttime postdate date data fecha datum "
    "完整日期 发布时间 评论时间 日期 时间 time timeus indexedat"  # The last two are Bluesky's.
)
_AUTHOR_ID_NAMES = (
    "authoridstr authorid useridstr userid accountid authordid authorfullname authorchannelid "
    "authormetaid postownerid ownerid fromid did uid 用户id"
)
_AUTHOR_NAMES = (
    "screenname userscreenname authorusername userusername authorhandle authoruniqueid handle "
    "username author user authorname authordisplayname authormetaname ownerusername nickname "
    "postownerusername influencer account autore utente autor 用户昵称 用户名 昵称"
)
_REPOST_NAMES = (
    "referencedtweetsretweetedid retweetedstatusidstr retweetedstatusid retweetstatusid "
    "retweetedtweetid retweettweetid retweetid repostof"
)
_REDDIT_NAMES = frozenset({"subreddit", "selftext", "upvoteratio", "numcomments", "commsnum"})
_COMMENT_PREFIXES = ("comment", "reply", "评论")
_AUDIENCE_NAMES = ("visibility", "subreddittype")
_LOCK_NAMES = ("userprotected", "authorprotected")
# A table that has all the names of one of these sets holds private messages.
_MESSAGE_TABLES = (
    {"threadid", "permalink", "from", "to"},  # Reddit's messages.csv
    {"channelurl", "conversationtype"},  # Reddit's chat_history.csv
    {"dest", "wascomment"},  # An inbox from Reddit's API
    {"dmconversationid"},  # X, API v2
    {"senderscreenname", "recipientscreenname"},  # X, API v1.1
    {"senderid", "recipientid"},  # X's archive
    {"sendername", "timestampms"},  # Messenger and Instagram
    {"sendername", "isunsent"},  # Messenger's encrypted chats
    {"conversationid", "senderprofileurl"},  # LinkedIn
    {"from", "issender"},  # Snapchat
)
# Rondine's labelled tables, its sheets and the predictions of fine-tuning are known by these.
_OWN_TABLES = ({"truncated", "skipped"}, {"id", "text", "chance"}, {"scored_as", "source_row"})
# A labelled table gains these where its input's columns would not give each post's text or id
# again. A name that the input has already gets the prefix.
ADDED_TEXT, ADDED_ID, CLASH_PREFIX = "post_text", "post_id", "predicted_"
# The usual names of columns that do not hold the text.
METADATA_NAMES = frozenset(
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


class RedditColumns(NamedTuple):
    """The indexes, from 0, of the columns that only Reddit's tables have."""

    title: int | None  # A submission's title, which is part of its text.
    own_id: int | None  # It is set in dumps and listings, where `id` is surely the row's own.
    edited: int | None
    removed_by: int | None
    # Arctic Shift fetches each post twice, and says what had changed. Its `_meta` is an object,
    # which a table may have flattened into the other two.
    meta: int | None
    was_deleted_later: int | None
    was_restored: int | None


class MetadataColumns(NamedTuple):
    """The indexes, from 0, of the columns beside the text, the id and the language."""

    keep: tuple[int, ...] = ()
    time: int | None = None
    author: int | None = None  # The account's id, where the table has its name too.
    handle: int | None = None
    repost_of: int | None = None
    time_of_day: int | None = None  # It is set where `time` may be only a date.
    audience: int | None = None  # It says who may see the post.
    locked: int | None = None  # It says whether the account is protected.
    edited: int | None = None  # It says when the post was edited.
    edit_history: int | None = None  # It lists the ids of all the versions of a tweet.
    reddit: RedditColumns | None = None
    is_private: bool = False  # Every row is a private message.
    has_language_hint: bool = False  # The language column holds a setting of the author's app.
    time_name: str = ""  # The plain name of the `time` column.
    # These say which tool wrote the table, where its texts need a repair.
    is_twarc: bool = False
    is_takeout: bool = False
    is_discord: bool = False
    # A labelled table has the columns of all its files, so these stand in where `time` is empty.
    other_times: tuple[int, ...] = ()

    @property
    def may_be_private(self) -> bool:
        """True if some rows of the table may be private."""
        return self.is_private or self.audience is not None or self.locked is not None


class Columns(NamedTuple):
    """The indexes, from 0, of the columns that a post is made from."""

    text: int
    short_text: int | None = None  # It stands in where `text` is an empty full-text cell.
    id: int | None = None
    language: int | None = None
    metadata: MetadataColumns | None = None
    is_own: bool = False  # Rondine wrote the table, so its texts have had their repairs.

    def used_indexes(self) -> list[int]:
        """Returns the index of every column that must be read, in order."""
        metadata = self.metadata or MetadataColumns()
        keep, *others = metadata
        others.extend((*(metadata.reddit or ()), *metadata.other_times))
        values = (self.text, self.short_text, self.id, self.language, *keep, *others)
        return sorted({value for value in values if type(value) is int})  # Which leaves out bools.


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """Returns a name's letters and digits in lower case, without what is in parentheses.

    So ` Tweet Text (raw)` and `tweet_text` have the same plain name.
    """
    name = re.sub(r"(?<=.)\([^()]*\)", "", unicodedata.normalize("NFKC", name[:1000]))
    return re.sub(r"[\W_]", "", name.casefold())


def text_rank(name: str) -> int | None:
    """Returns how surely a column of this name holds the text: lower is surer, None is not."""
    return _text_rank(name) if len(name) <= _MAX_NAME_CHARACTERS else None


@lru_cache(maxsize=4096)
def _text_rank(name: str) -> int | None:
    rank = _RANKS.get(plain_name(name))
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    if rank is None and len(words) == 2 and words[1] in _COMPOUND_ENDINGS:
        return None if words[0] in _NOT_TEXT_BEGINNINGS else COMPOUND
    return rank


def indexes_named(names: Sequence[str], wanted: str) -> list[int]:
    """Returns the columns with exactly this name, else those with its plain name."""
    exact = [index for index, name in enumerate(names) if name == wanted]
    plain = plain_name(wanted)
    return exact or [i for i, name in enumerate(names) if plain and plain_name(name) == plain]


def index_of(names: Sequence[str], wanted: str, flag: str | None = None) -> int:
    """Returns the index of the column with this name, else with this number, from 1.

    `flag` is the option that gave the name, for the error if there is no such column.
    """
    found = indexes_named(names, wanted)
    if len(found) == 1:
        return found[0]
    if wanted.isdecimal() and len(wanted) < 9 and 1 <= int(wanted) <= len(names):
        return int(wanted) - 1
    problem = "several columns are" if found else "no column is"
    raise FormatError(
        f"{problem} called {wanted!r}; use a name or number from: {_numbered_list(names)}",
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


def is_own_table(names: Sequence[str]) -> bool:
    """True if these are the columns of a table that Rondine wrote."""
    return any(signature.issubset(names) for signature in _OWN_TABLES)


def added_columns(names: Sequence[str]) -> tuple[int | None, int | None]:
    """Returns the text column and the id column that one of Rondine's tables has gained, if any."""
    marks = [names.index(name) for name in ("skipped", "chance") if name in names]
    if not (marks and is_own_table(names)):
        return None, None
    last = {re.sub(f"^({CLASH_PREFIX})+", "", name): index for index, name in enumerate(names)}
    # The input's own columns come first, and its `post_id` may be another post's.
    ids = [last[name] for name in ("id", ADDED_ID) if last.get(name, 0) > marks[0]]
    return last.get(ADDED_TEXT), max(ids, default=None)


@lru_cache(maxsize=256)
def find_columns(names: tuple[str, ...], wordless: frozenset[int], fields: Fields) -> Columns:
    """Returns the columns that `fields` names, and for the rest those of the usual names.

    A `wordless` column is not taken for the text: one called `tweets` is then a count.
    """
    keep = tuple(index_of(names, name, fields.keep_flag) for name in fields.keep)
    plain = [plain_name(name) for name in names]
    is_own, (added_text, added_id) = is_own_table(names), added_columns(names)
    if fields.text is not None:
        text, short_text = index_of(names, fields.text, "text_field"), None
    else:
        labels = keep if fields.are_labels else ()
        text, short_text = _text_columns(names, wordless, labels, added_text)
    # What a row is shows in the name of the input's own text column.
    text_name = plain[text if text != added_text or short_text is None else short_text]
    # In a table of comments, the text column's name starts with a word that others start with too.
    comment_prefix = next((word for word in _COMMENT_PREFIXES if text_name.startswith(word)), "")

    def first_present(*usual: str) -> int | None:
        found = (plain.index(name) for name in usual if name in plain)
        return next((index for index in found if index != text), None)

    def best_usual(usual: str) -> int | None:
        """In a table of comments, prefers `comment_date` to the post's `date`."""
        listed = usual.split()
        if not comment_prefix:
            return first_present(*listed)
        others = (name for name in listed if not name.startswith(("post", "tweet")))
        return first_present(*(comment_prefix + name for name in listed), *others)

    def named_or_usual(name: str | None, usual: str, flag: str) -> int | None:
        if not name:
            return best_usual(usual)
        return None if name == NO_FIELD else index_of(names, name, flag)

    time = named_or_usual(fields.time_column, _TIME_NAMES, "time_field")
    time_name = "" if time is None else plain[time]
    is_comment = comment_prefix or not {"parentid", "linkid", "commentid"}.isdisjoint(plain)
    is_twarc = {"conversationid", "authorid"} <= {*plain} or "twarcversion" in plain
    other_times = tuple(
        plain.index(name)
        for name in (_TIME_NAMES.split() if is_own and not fields.time_column else ())
        if name in plain and name != time_name
    )
    time_names = {time_name, *(plain[index] for index in other_times)}
    is_date_only = not time_names.isdisjoint(("date", "data", "fecha"))
    # Without a screen name beside it, `protected` is as likely to be a label.
    lock_names = (*_LOCK_NAMES, "protected") if "screenname" in plain else _LOCK_NAMES
    # An edit replaces the post with its id, so only a platform's table can tell of one. The ids of
    # any other table may be mere row numbers.
    edited_names = ["timestampedited", "editedtimestamp"]  # These two are Discord's.
    is_mastodon = "spoilertext" in plain
    if is_mastodon:
        edited_names.append("editedat")
    is_bluesky = "langs" in plain or {"uri", "cid"} <= {*plain} or "authordid" in plain
    language = first_present(*_LANGUAGE_NAMES)
    id = first_present(*_own_id_names(plain, text_name, comment_prefix))
    reddit = None
    # People often cut a dump of comments down to its text, id, time and author.
    if not _REDDIT_NAMES.isdisjoint(plain) or {"body", "createdutc"} <= {*plain}:
        is_dump = "createdutc" in plain and text_name in ("body", "selftext", "title")
        has_title = fields.text is None and not (is_comment or is_own)
        reddit = RedditColumns(
            title=first_present("title") if has_title else None,
            own_id=id if is_dump and id == first_present("id") else None,
            edited=first_present("edited"),
            removed_by=first_present("removedbycategory"),
            meta=first_present("meta"),
            was_deleted_later=first_present("metawasdeletedlater", "wasdeletedlater"),
            was_restored=first_present("metawasinitiallydeleted", "wasinitiallydeleted"),
        )
    metadata = MetadataColumns(
        keep=keep,
        time=time,
        author=named_or_usual(fields.author, _AUTHOR_ID_NAMES, "author_field"),
        handle=None if fields.author else best_usual(_AUTHOR_NAMES),
        repost_of=first_present(*_REPOST_NAMES.split()),
        time_of_day=first_present("time", "ora", "hora") if is_date_only else None,
        audience=first_present(*_AUDIENCE_NAMES),
        edited=first_present(*edited_names),
        edit_history=first_present("edithistorytweetids", "edithistorypostids"),
        locked=first_present(*lock_names),
        time_name=time_name,
        reddit=reddit,
        is_private=any(signature.issubset(plain) for signature in _MESSAGE_TABLES),
        has_language_hint=language is not None and (is_bluesky or is_mastodon),
        is_twarc=is_twarc and not is_own,
        is_takeout="commentcreatetimestamp" in plain and not is_own,
        is_discord={"authorid", "content", "attachments", "reactions"} <= {*plain},
        other_times=other_times,
    )
    return Columns(
        text,
        short_text,
        id if added_id is None else added_id,
        language,
        None if metadata == MetadataColumns() else metadata,
        is_own,
    )


def _text_columns(
    names: Sequence[str], wordless: frozenset[int], labels: tuple[int, ...], added: int | None
) -> tuple[int, int | None]:
    """Returns the indexes for `Columns.text` and `Columns.short_text`."""
    plain = [plain_name(name) for name in names]
    candidates = [
        index
        for index, name in enumerate(plain)
        if index not in labels and (index not in wordless or name == "text")
    ]
    ranks = {index: rank for index in candidates if (rank := text_rank(names[index])) is not None}
    if added is not None:  # It may be filled only where the input's own text would not do.
        ranks.pop(added, None)
        return added, min(ranks, key=ranks.__getitem__, default=None)
    if not ranks:  # A video's text is its description. Elsewhere that is more likely an account's.
        is_of_videos = any(name.startswith(("video", "aweme", "play")) for name in plain)
        last_resorts = ["desc", "description"] if is_of_videos else ["desc"]
        if "subreddit" in plain:
            last_resorts = ["title"]
        ranks = {index: COMPOUND for index in candidates if plain[index] in last_resorts}
    best = [index for index, rank in ranks.items() if rank == min(ranks.values())]
    if len(best) != 1:
        raise unclear_text_column(names)
    if ranks[best[0]] != FULL_TEXT:
        return best[0], None
    return best[0], next((index for index, rank in ranks.items() if rank == USUAL), None)


def _own_id_names(plain: Sequence[str], text: str, comment_prefix: str) -> tuple[str, ...]:
    """Returns the names under which to look for the row's id, best first.

    A comment's row also names the post or the video that it answers, which is not its own id.
    """
    if comment_prefix:
        return comment_prefix + "id", "idstr", "id", "commentid", "cid"
    if not text.startswith(("post", "tweet", "微博")):
        if "desc" in text:
            return "idstr", "id", "videoid", "awemeid", "noteid", *ID_NAMES
        if "commentid" in plain or "评论id" in plain:
            return "idstr", "id", "commentid", "评论id"
    return ID_NAMES


def unclear_text_column(names: Sequence[str]) -> FormatError:
    return FormatError(
        "cannot tell which column holds the text; "
        f"give --text_field one of: {_numbered_list(names)}",
        code=UNCLEAR_TEXT_COLUMN,
        flag="text_field",
    )


def _numbered_list(names: Sequence[str]) -> str:
    entries = [
        f"{n} {replace_undecodable(name.strip()[:40])!r}" for n, name in enumerate(names[:60], 1)
    ]
    return ", ".join(entries) + (", …" if len(names) > 60 else "")
