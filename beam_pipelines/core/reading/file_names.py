"""Tells from a file's name whether it may hold posts."""

import re

_COMPRESSION_SUFFIX = re.compile(r"\.(gz|gzip|bz2|zst|zstd|xz)$")
# For each reason to pass a file over, a pattern of whole names.
_NOT_DATA = {
    "hidden": r"\..*",
    "unfinished": r".*\.(tmp|temp|part|partial|crdownload|download|filepart|gstmp)",
    "a backup or lock": r"~\$.*|#.*#|.*~|.*\.(swp|bak|lock)",
    "a checksum": r"((md5|sha\d+)sums?|checksums?)(\..*)?|.*\.(md5|sha(1|256|512)|crc|sig|asc)",
    "media": r".*\.(jpe?g|png|gif|webp|avif|heic|bmp|tiff?|svg|ico|woff2?|[ot]tf|eot"
    r"|mp[34]|m4[av]|mov|webm|mkv|avi|ogg|opus|wav|flac)",
    "a page or document": r".*\.(pdf|html?|css)",
    "a script or settings": r".*\.(pyc?|ipynb|sh|ya?ml|toml|ini)",
    "a note": r"(readme|leggimi)([_-][^.]*)?(\.[a-z]{2})?(\.(txt|md|rst|markdown))?"
    r"|(licen[cs]e|copying|changelog|citation)(\.(txt|md|rst|cff))?",
    "a tool's own": r"_(success|metadata|common_metadata|started_.*|committed_.*)|thumbs\.db"
    r"|dataset_infos?\.json",
}
_REASON_OF_GROUP = {f"reason_{number}": reason for number, reason in enumerate(_NOT_DATA)}
_ANY_NOT_DATA = re.compile(
    "|".join(f"(?P<{group}>{_NOT_DATA[reason]})" for group, reason in _REASON_OF_GROUP.items()),
    re.DOTALL,
)
_TOOLS_FOLDERS = ("_temporary", "_work", "_stream", "__MACOSX", "__pycache__")
_ARCHIVE_TWEETS = re.compile(
    r"((community-|note-|twitter-circle-)?tweets?|direct-messages?(-group)?)"
    r"([-_ ]?(part)?\(?\d+\)?)?\.js"
)
_POSTS_IN_A_SCRIPT = re.compile(rb'(\xef\xbb\xbf)?\s*(window\.YTD\.tweets?\.|(\[\s*)?\{\s*")')


def suffix_of(name: str) -> str:
    """Returns the suffix before that of any compression: `csv` for `Posts.CSV.gz`."""
    _, dot, suffix = _base_name(name).rpartition(".")
    return suffix if dot else ""


def why_not_entered(folder: str) -> str | None:
    """Returns the reason to pass over a folder of this name, or None."""
    if folder.startswith("."):
        return "hidden"
    return "a tool's own" if folder in _TOOLS_FOLDERS else None


def why_not_data(name: str) -> str | None:
    """Returns the reason not even to open a file that was found in a folder, or None."""
    match = _ANY_NOT_DATA.fullmatch(_base_name(name))
    return _REASON_OF_GROUP[match.lastgroup] if match and match.lastgroup else None


def why_not_posts(name: str, head: bytes) -> str | None:
    """Returns the reason to pass over a .js file that starts with `head`, or None.

    X's archive keeps likes, settings and its viewer in .js files, as it does tweets.
    """
    if suffix_of(name) != "js" or _ARCHIVE_TWEETS.fullmatch(_base_name(name)):
        return None
    return None if _POSTS_IN_A_SCRIPT.match(head) else "a script or settings"


def is_data_file(name: str) -> bool:
    """True if a file's path below a folder is enough to say that it is to be read."""
    is_entered = not any(map(why_not_entered, name.split("/")[:-1]))
    return is_entered and not (why_not_data(name) or why_not_posts(name, b""))


def _base_name(name: str) -> str:
    return _COMPRESSION_SUFFIX.sub("", name.rpartition("/")[2].lower())
