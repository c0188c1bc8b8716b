"""Who may do what.

Browsers send a host's cookies to all of its ports, and with requests that other sites cause. So
the cookie only reads. To change anything takes the token itself, in a header.
"""

import hmac

from flask import Response, g, request
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Forbidden, Unauthorized

from nexrun.system.state import StateFolder

_PUBLIC = ("healthz", "static", "sign_out")
_COOKIE_MAX_AGE_SECONDS = 90 * 86400


class Authenticator:
    def __init__(self, state: StateFolder) -> None:
        self._state = state
        self.read_tokens()

    def read_tokens(self) -> None:
        self.token = self._state.secret("http-token")
        self._metrics_token = self._state.secret("metrics-token")
        self._pass = self._derived("pass")
        self._cookie = f"nexrun-{self._derived('name')[:8]}"  # daemons may share a host

    def check(self) -> None:
        """Raise unless the current request may go on."""
        reading = request.method in ("GET", "HEAD")
        if not reading and _is_foreign():
            raise Forbidden("requests from other origins change nothing")
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        bearer = given.strip() if scheme.lower() == "bearer" else ""
        g.has_token = _same(bearer, self.token)
        if request.endpoint in _PUBLIC or g.has_token:
            return
        if _same(bearer, self._metrics_token):
            if request.endpoint != "metrics":
                raise Forbidden("the metrics token opens only /metrics")
        elif not (reading and _same(request.cookies.get(self._cookie, ""), self._pass)):
            raise Unauthorized(
                "the token is missing or wrong; `nexrun dashboard` prints a link with it",
                www_authenticate=WWWAuthenticate("Bearer"),
            )

    def sign_in(self) -> Response:
        response, secure = Response(status=204), (request.origin or "").startswith("https:")
        response.set_cookie(
            self._cookie,
            self._pass,
            _COOKIE_MAX_AGE_SECONDS,
            path=None,  # the folder of the URL that the browser asked, with any proxy's prefix
            secure=secure,
            httponly=True,
            samesite="Lax",
        )
        return response

    def sign_out(self) -> Response:
        response = Response(status=204)
        response.delete_cookie(self._cookie, path=None)
        return response

    def _derived(self, purpose: str) -> str:
        return hmac.new(self.token.encode(), purpose.encode(), "sha256").hexdigest()


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())


def _is_foreign() -> bool:
    """The browser's own header comes first, since it also holds behind a proxy."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site != "same-origin"
    return request.origin is not None and request.origin.partition("://")[2] != request.host
