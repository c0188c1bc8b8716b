"""Checks on the functions that users hand over, made when they hand them over."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from nexrun.text import quoted

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
# An annotation may name what is defined further down, or only for a type checker.
_signature = partial(inspect.signature, annotation_format=Format.STRING)


def check_callable(fn: object) -> None:
    if not callable(fn):
        raise ValueError(
            f"{quoted(fn)} is not callable; pass the function itself, without calling it"
        )
    if _is_generator(fn):
        raise ValueError(
            "a generator function does nothing when it is called; "
            "remove its yield, or pass a function that loops over it"
        )


def _is_generator(fn: object) -> bool:
    while isinstance(fn, partial | MethodType):
        fn = fn.func if isinstance(fn, partial) else fn.__func__
    if not isinstance(fn, FunctionType):
        fn = type(fn).__call__
    return isinstance(fn, FunctionType) and bool(fn.__code__.co_flags & _GENERATOR)


def signature_error(
    fn: Callable[..., object], count: int, keywords: Mapping[str, Any] = {}
) -> str | None:
    """Why `fn` cannot be called with `count` positional arguments and these keywords."""
    # inspect.signature costs more than all the rest of defining a task.
    if type(fn) is partial:
        return signature_error(fn.func, count + len(fn.args), {**fn.keywords, **keywords})
    if type(fn) is MethodType:
        return signature_error(fn.__func__, count + 1, keywords)
    if type(fn) is not FunctionType:
        shared = isinstance(fn, type | BuiltinFunctionType)
        return (_signature_error_cached if shared else _signature_error)(fn, count, *keywords)
    code = fn.__code__
    fits = 0 <= code.co_argcount - count <= len(fn.__defaults__ or ())
    if fits and not keywords and not code.co_kwonlyargcount:
        return None
    return _signature_error_cached(fn, count, *keywords)


def _signature_error(fn: Callable[..., object], count: int, *keywords: str) -> str | None:
    try:
        # A decorator may supply arguments itself, so check the wrapper and not what it wraps.
        signature = _signature(fn, follow_wrapped=False)
    except TypeError, ValueError:  # many built-ins have no signature
        return None
    try:
        signature.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError as error:
        return str(error)
    return None


_signature_error_cached = lru_cache(maxsize=256)(_signature_error)


def partial_signature_error(
    fn: Callable[..., object], count: int, keywords: Mapping[str, Any]
) -> str | None:
    """The same, if more arguments are to follow."""
    try:
        _signature(fn, follow_wrapped=False).bind_partial(*range(count), **keywords)
    except TypeError as error:
        return str(error)
    return None


def takes_no_parameters(fn: Callable[..., object]) -> bool:
    try:
        return not _signature(fn).parameters
    except TypeError, ValueError:
        return False
