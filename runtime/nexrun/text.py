"""Making users' text safe to show."""

import re
from collections.abc import Iterable

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,200}:)[^\s/]{1,500}(?=@)")
_NAMED = r"([?&][\w.-]{{0,40}}(?:{})[\w.-]{{0,40}}=)[^\s&'\"]+"
_DOUBTFUL_PARAMETER = re.compile(_NAMED.format("pass|pwd|token|key|secret|sig|auth"), re.I)
# The same, without the ordinary words that hold those letters.
_PARAMETER = re.compile(
    _NAMED.format(
        r"(?<!com)(?<!by)pass(?!enger|age|ive)|pwd|(?<!max_)token|secret|auth(?!or(?!i[sz]))"
        r"|(?<!mon|tur|hoc)(?<!sort_)key(?!word|board|note)|(?<!de|as|in)sig(?!nal|n_?up|ht)"
    ),
    re.I,
)
_URL = re.compile(r"://[^\s'\"]+")
_TOKEN = re.compile(r"(?<=[/=])(?=[\w:-]{0,200}\d)[\w:-]{20,}")
_WORD_OR_NUMBER = r"(?:[A-Za-z][a-z]{0,13}\d{0,2}|\d{1,10})"
_SLUG = re.compile(
    rf"(?=.*[g-z]){_WORD_OR_NUMBER}(?:[_-]{_WORD_OR_NUMBER}){{2,}}|\d{{4}}-\d\d-\d\dT[\d:]+Z?"
)


def printable(text: str, keep: str = "") -> str:
    """Spell out control characters, except those in `keep`, so that no terminal obeys them."""
    if text.isprintable():
        return text
    return _CONTROL.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], text)


def storable(text: str) -> str:
    """Text that any database takes: no NUL, no lone surrogate, and no secret in a URL."""
    return redact(text).encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def redact(text: str, in_doubt: bool = False) -> str:
    """Hide passwords, secret parameters and long tokens in the URLs of `text`.

    With `in_doubt`, also what only looks a little like one. Tasks' default names are made so, and
    must never change: their history goes by them.
    """

    def token(found: re.Match[str]) -> str:
        return "***" if in_doubt or not _SLUG.fullmatch(found[0]) else found[0]

    if "://" in text:
        text = URL_PASSWORD.sub(r"\1***", text)
        text = _URL.sub(lambda url: _TOKEN.sub(token, url[0]), text)
    parameter = _DOUBTFUL_PARAMETER if in_doubt else _PARAMETER
    return parameter.sub(r"\1***", text) if "=" in text else text


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def quoted(value: object) -> str:
    return shorten(redact(repr(value)), 80)


def plural(count: int, noun: str, several: str = "") -> str:
    return f"{count:,} {noun if count == 1 else several or noun + 's'}"


def join_words(items: Iterable[str], last: str = "and") -> str:
    *most, final = items
    return f"{', '.join(most)} {last} {final}" if most else final


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence with the nearest known word, after a space; empty if none is near."""
    from difflib import get_close_matches

    spellings = {name.lower(): name for name in known}
    word = word.lower()[:200]
    near = get_close_matches(word, spellings, n=1) or [n for n in spellings if word and word in n]
    return f" Did you mean {spellings[near[0]]!r}?" if near else ""
