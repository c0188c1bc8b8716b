"""Checks on the functions that users hand over, made when they hand them over."""

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from types import FunctionType
from typing import Any

from nexrun.text import quoted

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


def check_callable(fn: object) -> None:
    if not callable(fn):
        raise ValueError(
            f"{quoted(fn)} is not callable; pass the function itself, without calling it"
        )
    if (
        fn.__code__.co_flags & _GENERATOR
        if type(fn) is FunctionType
        else inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn)
    ):
        raise ValueError(
            "a generator function does nothing when it is called; "
            "remove its yield, or pass a function that loops over it"
        )


def misfit(fn: Callable[..., object], count: int, keywords: Mapping[str, Any] = {}) -> str | None:
    """Why `fn` cannot be called with `count` positional arguments and these keywords."""
    if type(fn) is FunctionType and not keywords:
        code = fn.__code__
        if code.co_argcount == count and not code.co_kwonlyargcount:
            return None
        return _misfit_cached(fn, count)
    return _misfit(fn, count, *keywords)


def _misfit(fn: Callable[..., object], count: int, *keywords: str) -> str | None:
    try:
        # A decorator may supply arguments itself, so judge the wrapper and not what it wraps.
        signature = inspect.signature(fn, follow_wrapped=False)
    except (TypeError, ValueError):  # many built-ins have no signature
        return None
    try:
        signature.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError as error:
        return str(error)
    return None


_misfit_cached = lru_cache(maxsize=256)(_misfit)


def takes_no_parameters(fn: Callable[..., object]) -> bool:
    try:
        return not inspect.signature(fn).parameters
    except (TypeError, ValueError):
        return False
