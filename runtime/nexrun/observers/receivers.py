"""Alert URLs, through apprise."""

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from hashlib import sha256
from typing import TYPE_CHECKING

from gevent import Timeout

from nexrun.errors import NexrunError, require_extra
from nexrun.observers.alert_text import Message

if TYPE_CHECKING:
    from apprise import Apprise

_TIMEOUT_SECONDS = 60.0


def receivers(urls: Sequence[str]) -> dict[str, Callable[[Message], bool]]:
    """By a digest of each URL, which is a secret and must not be stored."""
    if not urls:
        return {}
    require_extra("alerts", "App(alerts=)", "apprise")
    from apprise import Apprise, AppriseAsset

    _keep_urls_out_of_the_log()
    found: dict[str, Callable[[Message], bool]] = {}
    for number, url in enumerate(urls, 1):
        if not (receiver := Apprise(asset=AppriseAsset(async_mode=False))).add(url):
            raise NexrunError(
                f"alert URL number {number} is not one that apprise knows; write, for instance, "
                "mailto://USER:PASSWORD@HOST, slack://TOKEN or, for a webhook, jsons://HOST/PATH"
            )
        # So short that it cannot confirm a guess at a password.
        digest = sha256(url.encode(errors="replace")).hexdigest()[:6]
        found[digest] = partial(_notify, receiver)
    return found


def _notify(receiver: Apprise, message: Message) -> bool:
    kind = "success" if message.good else "failure"
    with Timeout(_TIMEOUT_SECONDS, False):  # apprise's own limit starts again with each byte
        return bool(
            receiver.notify(message.body, message.title, notify_type=kind, body_format="text")
        )
    return False


@cache
def _keep_urls_out_of_the_log() -> None:
    """These libraries quote URLs."""
    for name in ("apprise", "urllib3"):
        logging.getLogger(name).addHandler(logging.NullHandler())
