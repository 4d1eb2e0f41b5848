"""ekphrasis' patterns and placeholders, which load without its downloaded word statistics."""

from ekphrasis.classes.exmanager import ExManager
from ekphrasis.dicts.emoticons import emoticons

# In the order that the AlBERTo recipe replaces them.
ENTITIES = ("url", "email", "user", "percent", "money", "phone", "time", "date", "number")
PLACEHOLDERS = (*(f"<{name}>" for name in ENTITIES), "<hashtag>", "</hashtag>")


def without_backtracking(pattern: str) -> str:
    """The same matches. In the pattern for times, two adjacent `\\d+` would take cubic time."""
    return pattern.replace(r"(?:\d+)?\.?\d+", r"(?:\d*+\.)?\d++")


PATTERNS = {
    name.lower(): without_backtracking(text) for name, text in ExManager.expressions.items()
}

# Keys without a sign are words too (dx, xp); the two laughs are not.
EMOTICONS = frozenset(
    {face for face in emoticons if not face.isalnum()} | {"xD", "XD", "^^", "^_^"}
)
