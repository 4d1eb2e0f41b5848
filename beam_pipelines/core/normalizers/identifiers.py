"""Finds what points to a person: links, e-mail addresses, handles, and phone and account numbers.

The patterns go into tokenizer.json too, so they keep to what Python and Oniguruma read alike: no
flags, no shorthand classes, and no `{n,m}+`, which Oniguruma takes for a second repetition. Each is
bounded or starts only where a run starts, so time is linear.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from .scripts import DIGITS, HAN, LATIN, SPACED, UNSPACED


def _any_case(pattern: str) -> str:
    return re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", pattern)


_D = f"[{DIGITS}]"  # This is `\d`, spelt out.
_AT = "[@＠]"

# The sure top-level domains are no words. One that is also a word makes a link only with a path or
# after a longer name, so `done.it was` holds no link.
_SURE_TLDS = "com|org|net|edu|gov|info|biz|xyz|eu|uk|fr|ru|jp|cn|br|nl|pl|ch"
_TLDS = (
    f"{_SURE_TLDS}|app|art|bio|blog|chat|club|dev|link|live|news|online|page|shop|site|social"
    "|space|store|tech|a[c-gilmoq-uwxz]|b[abd-jmnorstwyz]|c[acdf-ik-oruv-z]|d[ejkmoz]|e[cegr-u]"
    "|f[ijkmor]|g[ad-il-np-uwy]|h[kmnrtu]|i[del-oq-t]|j[emop]|k[eg-imnprwyz]|l[a-cikr-vy]"
    "|m[ac-eghk-z]|n[ace-gilopruz]|om|p[ae-hk-nr-twy]|qa|r[eosuw]|s[a-eg-ik-or-vx-z]"
    "|t[cdf-hj-ortvwz]|u[agksyz]|v[acegin]|w[fs]|y[et]|z[amw]"
)
_PICTURE_HOST = r"\.(?:twitter|x)\.com/"
# A word that runs into `www.` or `pic.x.com` is no part of the host.
_LABELS = rf"(?:[A-Za-z0-9]++(?:-[A-Za-z0-9]++)*+(?!(?<=pic){_PICTURE_HOST}|(?<=www)\.)\.)+"
_HOST = (
    rf"{_LABELS}(?:(?:{_TLDS}|{_TLDS.upper()})(?=(?::[0-9]{{2,5}})?/[{LATIN}@＠~?#])"
    rf"|(?:{_SURE_TLDS}|COM|ORG|(?<=[A-Za-z0-9-]{{5}}\.)(?:it|de|es|ca|tv)(?!['’]))"
    rf"(?!(?!https?://|pic\.|{_D}{{7}})[{LATIN}]|[{LATIN}.+-]{{0,64}}{_AT}[{LATIN}-]++\.))"
)
# Another script ends a link, unless it fills a part of it. In a script without spaces the sentence
# may go on after a last slash, so there it takes more to show that.
_REST_OF_LINK = (
    rf"(?:[!$-'*-,.:;?@＠~]*+[{LATIN}/=#-]++"
    rf"|(?<=_)\([{LATIN}%,.'-]{{1,80}}\)|\[[{LATIN}]{{0,40}}\](?=[=\[])"
    rf"|(?<=[/=#_-])[{SPACED}]++(?:[.+,][{SPACED}]++)*+"
    rf"|(?:(?<==)|(?<=/wiki/)|(?<=/item/)|(?<=/tag/)|(?<=/hashtag/))[{UNSPACED}]++"
    rf"|(?<=[/_-])[{UNSPACED}]++(?=/|[.?][a-z]))*+"
)
_LINK = (
    rf"(?:{_any_case('https?://t[.]co/')}[A-Za-z0-9]++"
    rf"|(?:{_any_case('(?:https?|ftp)://')}|{_any_case('pic' + _PICTURE_HOST)}"
    rf"|(?:(?<![{LATIN}@＠])|(?<={_D})){_any_case('www')}\.(?=[{LATIN}{SPACED}])"
    rf"|(?<!{_AT})www\.(?=[a-z0-9-]{{1,63}}\.(?:{_TLDS})(?![{LATIN}]))"
    rf"|(?<![{LATIN}@＠#$])(?<![{LATIN}][.-]){_HOST}){_REST_OF_LINK}"
    # These are a link that was cut off, and a channel on Discord.
    rf"|(?<![{LATIN}])https?:?/?(?=…)|<#[0-9]{{15,20}}>)"
    r"(?::?/?…++)?+"
)

_DOMAIN = rf"(?:[{LATIN}-]++\.)+[A-Za-z][A-Za-z]++"
_MAILBOX = r"(?<![{0}+@＠-])(?<![{0}+-]\.)[{0}+-]++(?:\.[{0}+-]++)*+[@＠]"
# After a word in another script, `@name.surname` is likelier a handle than a domain.
_EMAIL = (
    rf"(?:{_MAILBOX.format(LATIN)}{_DOMAIN}"
    rf"|{_MAILBOX.format(SPACED)}(?:[{LATIN}{SPACED}-]++\.)+(?:{_SURE_TLDS}|рф))(?![{LATIN}])"
)

# After a full stop, a capitalized or elided word starts the next sentence. `@4.50` is a price.
_LATIN_NAME = (
    rf"(?!{_D}++[.,:]{_D})[{LATIN}]++"
    rf"(?:[{LATIN}.-]{{0,64}}\.(?:social|com|org|net)(?![{LATIN}]))?+"
    rf"(?:\.(?![a-z][a-z]?['’])(?:[a-z0-9_]|[A-Za-z]++[0-9_])[{LATIN}]*+)*+(?:@{_DOMAIN})?+"
)
# YouTube makes a name unique with an ending such as `-bd4xk`.
_NAME_SUFFIX = "-(?:[a-z]++[0-9][a-z0-9]*+|[а-я]++[0-9][а-я0-9]*+)"
# Reddit's editor writes a backslash before each underscore of a name or a link.
_ESCAPE_IN_A_NAME = r"(?:(?<=[A-Za-z0-9@])|(?<=[A-Za-z0-9]/|\\_))\\(?=_(?:\\_){0,8}[A-Za-z0-9])"
_DIRECTION_MARK = "[\u200e\u200f\u2066-\u2068]"
# A name that starts in Latin letters ends with them. Weibo's and YouTube's may be in any script.
_HANDLE = (
    rf"<@[!&]?[0-9]{{15,20}}>|{_AT}{_DIRECTION_MARK}?(?:{_LATIN_NAME}|[{SPACED}][{SPACED}{LATIN}]*+"
    rf"|[{HAN}][{HAN}{LATIN}-]{{0,29}}|[{UNSPACED}][{UNSPACED}{LATIN}]{{0,29}})(?:{_NAME_SUFFIX})?+"
    rf"|(?:(?<![{LATIN}/])|(?<={_D}{{7}}))/?u/[A-Za-z0-9_][A-Za-z0-9_-]{{2,}}"
)

_SEP = "[ \xa0-]"
_NOT_THE_NEXT_IBAN = rf"(?! [A-Za-z]{{2}}[0-9]{{2}}(?:{_SEP}?[A-Za-z]{{0,4}} ?[0-9]){{10}})"
IBAN = (
    rf"(?:(?:(?<![A-Z0-9])|(?<=IBAN))(?:IT ?|[A-Z]{{2}})|(?<![{LATIN}])[A-Za-z][a-z])[0-9]{{2}}"
    rf"(?:(?:[A-Za-z]{{0,4}}[0-9]){{10,30}}"
    rf"|(?:{_SEP}?[A-Za-z]{{1,4}})?+"
    rf"(?:{_NOT_THE_NEXT_IBAN}{_SEP}?[A-Za-z]{{0,3}}[0-9]){{10,30}})[A-Z]*+"
)

_DASH = "\u2010-\u2013\u2212\u30fc\uff0d-"  # Japanese keyboards give the long vowel's sign.
_NEXT_DIGIT = rf"(?:[ \xa0./{_DASH}]?|\) ?| ?\(| - ){_D}"
# These stop short of a second number that follows after a space.
_LAST_DIGITS = rf"(?:(?!(?= )(?:{_NEXT_DIGIT}){{9}}){_NEXT_DIGIT}){{0,6}}"
_PHONES = (
    # A number may have a country code, unless it is a decimal or has dots between its thousands.
    rf"\(?[+＋](?!{_D}++\.{_D}{{1,4}}(?!{_D}|\.{_D})|{_D}{{1,3}}(?:\.{_D}{{3}})++(?!{_D}))"
    rf" ?\(?(?!0){_D}(?:{_NEXT_DIGIT}){{8}}{_LAST_DIGITS}",
    rf"00[1-9](?:{_NEXT_DIGIT}){{9}}{_LAST_DIGITS}",
    # It may have a leading zero, unless it starts as a date or a time does.
    r"0[1-9](?:[.-][0-9]{2}){4}",
    rf"\(?(?!{_D}{{2}}[./-]{_D}{{1,2}}(?!{_D})|000)[0０٠۰]{_D}(?:{_NEXT_DIGIT}){{7}}{_LAST_DIGITS}",
    # These are North American numbers, and then the other ways to group an Italian mobile number.
    rf"(?:1[.-])?\(?{_D}{{3}}\)?[ \xa0.-]?{_D}{{3}}[ \xa0.-]?{_D}{{4}}",
    r"3[1-9][0-9](?:[ ./-][0-9]{6,7}|[ ./-][0-9]{2}[ .-][0-9]{2}[ .-][0-9]{3})",
    r"3[1-9][0-9][./][0-9]{3}\.[0-9]{2}\.[0-9]{2}",
)
PHONE = (
    rf"(?<![{DIGITS}$€£¢])"  # A phone number is neither money,
    rf"(?!(?<={_D}[.,])(?:{_D}{{7}}|{_D}++(?!{_SEP}{_D})))"  # nor a fraction,
    rf"(?!(?<={_D}[.:]){_D}{_D}(?!{_D}))"  # nor the minutes of a time.
    rf"(?:{'|'.join(_PHONES)})(?![{DIGITS}%$€£¢])"
)

# This is seven or more digits in a row, except for a round number.
DIGIT_RUN = rf"(?<!{_D})(?![1-9][0-9]?00000++(?!{_D})){_D}{{6}}{_D}++"
# This is nine or more in groups, as on a card, except for years, dates and round numbers.
DIGIT_GROUPS = (
    rf"(?<!{_D})(?!(?<={_D}[.,:/]){_D}{_D}?+(?!{_D})|000"
    rf"|(?:19|20)[0-9]{{2}}[ -](?:(?:19|20)[0-9]{{2}}|[01][0-9]-)"
    rf"|[0-9]{{2}}-[0-9]{{2}}-(?:19|20)|[0-9]{{1,3}}(?: [0-9]{{3}})? 000 000)"
    rf"(?=\(?{_D}(?:\)?{_SEP}?{_D}){{8}})(?=[{DIGITS}() \xa0-]{{0,12}}{_D}{{3}})"
    rf"(?:\({_D}++\)|{_D}++)(?:{_SEP}?{_D}++)++"
)

# All the numbers above hold this, which is far quicker to look for.
MANY_DIGITS = r"\d(?:\D{0,4}\d){6}"


@dataclass(frozen=True)
class Rule:
    """Replaces every match of a pattern, which is compiled on first use."""

    pattern: str
    replacement: str
    guard: str = ""  # This quick pattern is found in every text that the rule changes.

    @cached_property
    def compiled(self) -> re.Pattern[str]:
        return re.compile(self.pattern)

    @cached_property
    def compiled_guard(self) -> re.Pattern[str]:
        return re.compile(self.guard)


def apply_rules(rules: Iterable[Rule], text: str) -> str:
    for rule in rules:
        if rule.compiled_guard.search(text):
            text = rule.compiled.sub(rule.replacement, text)
    return text


def link_and_name_rules(link: str, email: str, handle: str) -> tuple[Rule, ...]:
    """Returns the rules that put these placeholders for the identifiers that hold no space.

    Links go first, since they may hold the others.
    """
    return (
        # Discord's <:name:id> becomes :name:, as its author typed it.
        Rule("<a?(?=:[A-Za-z0-9_]{2,32}:[0-9]{15,20}>)|(?<=:)[0-9]{15,20}>", "", ">"),
        Rule(_ESCAPE_IN_A_NAME, "", r"\\_"),
        Rule(_LINK, link, r"[.:…#](?:(?<=\.)[^ .]|//|(?<=…)|(?<=<#))"),
        Rule(_EMAIL, email, rf"{_AT}[^ .@＠]*+\.[^ ]"),
        Rule(_HANDLE, handle, "[@＠/]"),
    )


# A noncharacter marks both sides of each placeholder until all are in place. It then becomes a
# space where the placeholder would run into its neighbour, and so be read as a new identifier.
_MARK = "\uffff"
_JOINS = "[.:/@＠+-]"
MASKING_RULES = (
    Rule(_MARK, " ", _MARK),
    *link_and_name_rules(*(f"{_MARK}{word}{_MARK}" for word in ("http", "email", "@user"))),
    Rule(IBAN, f"{_MARK}iban{_MARK}", MANY_DIGITS),
    Rule(PHONE, f"{_MARK}phone{_MARK}", MANY_DIGITS),
    Rule(f"{DIGIT_GROUPS}|{DIGIT_RUN}", f"{_MARK}number{_MARK}", MANY_DIGITS),
    Rule(
        rf"{_MARK}(?:{_MARK}|(?<=[{LATIN}@＠].)(?=[{LATIN}@＠])|(?<=[{LATIN}]{_JOINS}.)(?=[a-z])"
        rf"|(?<=[a-z].)(?=…|{_JOINS}++[a-z0-9_{_MARK}]))",
        " ",
        _MARK,
    ),
    Rule(_MARK, "", _MARK),
)
_MAX_PASSES = 4  # Where identifiers run into each other, masking one may expose the next.


def mask_identifiers(raw: str) -> str:
    """Returns the text with `@user`, `http`, `email`, `phone`, `iban` and `number` put in."""
    for _ in range(_MAX_PASSES):
        masked = apply_rules(MASKING_RULES, raw)
        if masked == raw:
            break
        raw = masked
    return raw
