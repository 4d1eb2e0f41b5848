"""What depends on the writing system: ranges of characters, and the rules of letter case."""

# The ranges go between the brackets of a regular expression. They are spelt out because engines
# disagree on `\w`, `\d` and `\s`, and on the version of Unicode.

# Full-width and mathematical letters and digits are ordinary ones in another typeface.
STYLED = "\uff10-\uff19\uff21-\uff3a\uff41-\uff5a\U0001d400-\U0001d7ff"
# These are ASCII, Arabic, Persian, Devanagari, Bengali, Thai, full-width and mathematical.
DIGITS = (
    "0-9\u0660-\u0669\u06f0-\u06f9\u0966-\u096f\u09e6-\u09ef\u0e50-\u0e59\uff10-\uff19"
    "\U0001d7ce-\U0001d7ff"
)
LATIN = f"A-Za-z0-9_\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u02af\u0300-\u036f\u1e00-\u1eff{STYLED}"
# These other scripts put spaces between words: Greek to Sinhala, then Georgian, Ethiopic and
# Tifinagh. Their commas and full stops are left out.
SPACED = (
    "\u0386\u0388-\u0556\u0561-\u0587\u0591-\u05f2\u0620-\u0669\u066e-\u06d3\u06d5-\u0963"
    "\u0966-\u0dff\u10a0-\u10ff\u1200-\u135f\u1f00-\u1fff\u2d30-\u2d6f"
)
HAN = "\u3005\u3400-\u4dbf\u4e00-\u9fff\U00020000-\U000323af"
# No space need follow a word in Thai, Lao, Tibetan, Burmese, Khmer, Japanese, Korean or Chinese.
UNSPACED = (
    "\u0e01-\u0eff\u0f40-\u0fbc\u1000-\u1049\u1780-\u17d3\u3041-\u30fa\u30fc-\u30ff\uff66-\uff9f"
    f"\u1100-\u11ff\u3131-\u318e\uac00-\ud7a3{HAN}"
)
WHITE_SPACE = " \t-\r\x1c-\x1f\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"

_LANGUAGES_WITH_DOTLESS_I = ("tr", "az")


def capital_rules(language: str) -> list[tuple[str, str]]:
    """Returns each capital that `str.lower` gets wrong in this language, with its small letter.

    In any language it would leave a loose dot after the i of İ.
    """
    if language in _LANGUAGES_WITH_DOTLESS_I:
        return [("İ", "i"), ("I", "ı")]
    return [("İ", "i")]


def lower(text: str, language: str) -> str:
    """Lower-cases `text` by the rules of the language."""
    if "I" in text or "İ" in text:
        for capital, small in capital_rules(language):
            text = text.replace(capital, small)
    return text.lower()
