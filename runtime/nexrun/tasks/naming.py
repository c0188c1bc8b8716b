"""Default names. The ledger knows a task by its name, so it must survive edits around it."""

import ast
import linecache
import re
from collections import defaultdict
from functools import lru_cache, partial
from types import CodeType
from zlib import crc32

from nexrun.text import URL_PASSWORD, printable, quoted, redact, shorten

_MAX_NAME_LEN = 200
_MAX_SHOWN_LEN = 80
_UNSTORABLE = re.compile("[\0\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SECRET = r"(?:pass(?:word|wd|phrase)?|pwd|token|secret|api[_-]?key|access[_-]?key)"
_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s"'&;|)]+)"""
# What leads up to a password in a command line. Each is followed by the password itself.
_LEADS = (
    rf"(?i:{_SECRET}(?:_\w{{1,20}})?=|_key=)",
    rf"(?i:--[\w-]{{0,30}}{_SECRET} (?!-))",
    rf"(?i:(?:authorization|{_SECRET}): ?(?:(?:bearer|basic|token) )?)",
    r"\b(?:mysql|mariadb)[^;|&]{0,200}? -p",
    r"\b(?:sshpass -p ?|redis-cli [^;|&]{0,200}?(?<= )-a )",
    r"\bcurl [^;|&]{0,200}?(?<= )(?:-u ?|--user[ =])[^\s:]{1,100}:",
)
_PASSWORD = re.compile(rf"({'|'.join(_LEADS)}){_VALUE}|{URL_PASSWORD.pattern}")


def parse_name(value: object) -> str:
    name = value.strip() if isinstance(value, str) else ""
    if not 0 < len(name) <= _MAX_NAME_LEN or _UNSTORABLE.search(name):
        rule = f"give text of 1 to {_MAX_NAME_LEN} characters, without NUL"
        raise ValueError(f"{quoted(value)} is not a name: {rule}")
    if name.isdigit() or name == "*":
        raise ValueError(f"the name {name!r} would be taken for a run id or for all; add a word")
    return name


def without_passwords(command: str) -> str:
    return _PASSWORD.sub(lambda found: f"{found[1] or found[2]}***", " ".join(command.split()))


def name_of_text(text: str) -> str:
    """A command line or source as a name. A checksum stands for long tokens and what is cut."""
    text = without_passwords(text)  # first, since a checksum would give a short one away
    shown = shorten(printable(redact(text, in_doubt=True)), _MAX_SHOWN_LEN)
    if shown == text:
        return text
    return f"{shown} [{crc32(text.encode(errors='replace')):08x}]"


def name_of_callable(fn: object, home: str) -> str:
    """The qualified name, after the module unless that is `home`, where the task is defined."""
    while isinstance(fn, partial):
        fn = fn.func
    if is_lambda(fn):
        return name_of_text(_lambda_source(fn.__code__))  # type: ignore[attr-defined]
    named = fn if hasattr(fn, "__qualname__") else type(fn)
    name = str(named.__qualname__).rpartition("<locals>.")[2]
    module = getattr(named, "__module__", None)
    return name if module in (home, "__main__", "builtins", None) else f"{module}.{name}"


def is_lambda(fn: object) -> bool:
    return getattr(getattr(fn, "__code__", None), "co_name", "") == "<lambda>"


def _lambda_source(code: CodeType) -> str:
    linecache.checkcache(code.co_filename)
    on_line = _lambdas("".join(linecache.getlines(code.co_filename))).get(code.co_firstlineno, [])
    # Of several on one line, it is the innermost whose body fits the code.
    found = (node for node in reversed(on_line) if len(on_line) == 1 or _is_body(node.body, code))
    return next(map(ast.unparse, found), "lambda")


def _is_body(body: ast.expr, code: CodeType) -> bool:
    spots = [(line, column) for line, _, column, end in code.co_positions() if end]
    if not spots:  # Python gives no position to a body that is only a constant
        return isinstance(body, ast.Constant) and repr(body.value) == repr(code.co_consts[-1])
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    return all(start <= spot <= end for spot in spots)


@lru_cache(maxsize=4)
def _lambdas(source: str) -> dict[int, list[ast.Lambda]]:
    by_line = defaultdict(list)
    try:
        tree = ast.parse(source)
    except SyntaxError, ValueError:  # the file has changed since, or it only embeds Python
        return {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            by_line[node.lineno].append(node)
    return by_line
