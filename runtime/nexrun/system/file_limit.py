"""The limit on open files: high for nexrun's processes, and as it was for the programs they start.

systemd's soft limit of 1,024 protects programs that use select(), so it must not be passed on.
"""

import resource
from collections.abc import Callable
from functools import wraps

_WANTED = 524_288  # systemd's hard limit
_original = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
_raised = _original


def raise_file_limit() -> None:
    global _raised
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    _raised = max(soft, min(hard, _WANTED))
    resource.setrlimit(resource.RLIMIT_NOFILE, (_raised, hard))


def with_original_file_limit[**P, T](start_program: Callable[P, T]) -> Callable[P, T]:
    """The function must open no file itself: every number below that limit may be in use."""

    @wraps(start_program)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft != _raised:  # the app has set its own
            return start_program(*args, **kwargs)
        resource.setrlimit(resource.RLIMIT_NOFILE, (_original, hard))
        try:
            return start_program(*args, **kwargs)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))

    return wrapper
