"""Shared patterns and emoticons. Most are ekphrasis', and load without its word statistics.

ekphrasis installs much that these do not need, so an export gets this module as plain values.
Every public name must therefore be a constant that `repr` can write, except for `token_pattern`.
"""

import warnings

# Python warns of ekphrasis' invalid escapes when it compiles them, which uv leaves to the import.
with warnings.catch_warnings(action="ignore"):
    from ekphrasis.classes.exmanager import ExManager
    from ekphrasis.dicts.emoticons import emoticons


def _without_backtracking(pattern: str) -> str:
    """Keeps the matches. In the pattern for times, two adjacent `\\d+` would take cubic time."""
    return pattern.replace(r"(?:\d+)?\.?\d+", r"(?:\d*+\.)?\d++")


# These are in the order in which the AlBERTo recipe replaces them.
ENTITIES = ("url", "email", "user", "percent", "money", "phone", "time", "date", "number")
PLACEHOLDERS = (*(f"<{name}>" for name in ENTITIES), "<hashtag>", "</hashtag>")

PATTERNS = {
    name.lower(): _without_backtracking(text) for name, text in ExManager.expressions.items()
}

TAG_BY_EMOTICON: dict[str, str] = dict(emoticons)  # For example, `:)` gives `<happy>`.

# `social` keeps these whole. Faces without a sign are also words (dx, xp), but for the two laughs.
EMOTICONS = frozenset(
    {face for face in emoticons if not face.isalnum()} | {"xD", "XD", "^^", "^_^"}
)

# How a retweet starts. These are Rondine's own, for all that must recognize one, in re or in RE2.
RETWEET_WORD = "rt"
RETWEET_MARK = rf"(?:{RETWEET_WORD}|mt)"  # "MT" marks a modified tweet.
RETWEET_PUNCTUATION = ':"“'  # These may stand between the mark and the handle.


def token_pattern() -> str:
    """Returns the pattern of ekphrasis' SocialTokenizer, which is slow to build."""
    with warnings.catch_warnings(action="ignore"):  # It also has a stray `[[`.
        from ekphrasis.classes.tokenizer import SocialTokenizer

        return _without_backtracking(SocialTokenizer().tok.pattern)
