"""Making the standard library cooperate with gevent."""

import sys

from nexrun.errors import NexrunError


def patch() -> None:
    from gevent import monkey

    if not monkey.is_module_patched("socket"):
        if "ssl" in sys.modules:
            raise NexrunError(
                "ssl was imported before gevent could patch it, probably by a sitecustomize or "
                ".pth file; HTTPS would fail in jobs, so remove that import"
            )
        monkey.patch_all()
