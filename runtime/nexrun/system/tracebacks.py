"""Exceptions and stacks as text, with only the frames that concern the user."""

import importlib
import os
import traceback
from types import FrameType

from nexrun.text import shorten

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_GEVENT = f"{os.sep}gevent{os.sep}"
_BUILT_IN = (PACKAGE, os.path.dirname(os.__file__), "<frozen")
_MAX_LEN = 32_000


def summary(error: BaseException) -> str:
    try:
        message = " ".join(str(error)[:2000].split())
    except BaseException:
        message = "<its __str__ failed>"
    return shorten(f"{type(error).__name__}: {message}".removesuffix(": "), 500)


def full_text(error: BaseException, users_only: bool = False) -> str:
    """If no frame is the user's, the fault is nexrun's: all are shown, unless `users_only`."""
    try:
        report = traceback.TracebackException.from_exception(error)
        own = _without_ours(report.stack)
        if users_only and all(_GEVENT in frame.filename for frame in own) and not error.__cause__:
            return ""
        if own or isinstance(error, SyntaxError):  # which names its own place
            report.stack[:] = own
        text = "".join(report.format())
    except BaseException:
        text = summary(error)
    half = _MAX_LEN // 2
    return text.rstrip() if len(text) <= _MAX_LEN else f"{text[:half]}\n...\n{text[-half:]}"


def stack_text(frame: FrameType | None) -> str:
    frames = _without_ours(traceback.extract_stack(frame, 50)) if frame else []
    return "".join(traceback.format_list(frames)).rstrip()


def is_users_file(path: str) -> bool:
    return not (path.startswith(_BUILT_IN) or "site-packages" in path)


def users_frames(frame: FrameType | None) -> list[FrameType]:
    """Innermost first, leaving out nexrun, installed packages and the standard library."""
    frames = [found for found, _ in traceback.walk_stack(frame)] if frame else []
    outside = [found for found in frames if not found.f_code.co_filename.startswith(_BUILT_IN)]
    own = [found for found in outside if is_users_file(found.f_code.co_filename)]
    return own or outside or frames


def _without_ours(stack: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    # The last is gevent's compiled code.
    ours = (PACKAGE, importlib.__file__, "<frozen importlib", "<frozen runpy", "src/gevent/")
    return [frame for frame in stack if not frame.filename.startswith(ours)]
