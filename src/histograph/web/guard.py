"""Who may talk to the viewer. These are patient images."""

import re
import secrets
from collections.abc import Container

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MOST_UPLOAD_BYTES = 32 << 20
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost)(:\d{1,5})?")  # any port, for the near end of an SSH tunnel
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "strict-origin",  # the page's first address holds the token
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Guard:
    """The token comes as `?token=` or as a bearer token. Never in a cookie: a browser sends those to every port.

    Only the paths in `shell` are served without it, so that a reloaded page can start and then send the token itself.
    """

    def __init__(self, app: ASGIApp, token: str, shell: Container[str]) -> None:
        self._app, self._token, self._shell = app, token, shell

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await (self._refusal(HTTPConnection(scope)) or self._app)(scope, receive, send_with_headers)

    def _refusal(self, request: HTTPConnection) -> Response | None:
        headers, host = request.headers, request.headers.get("host", "")
        if not _LOOPBACK.fullmatch(host):
            return _refused(403, "The viewer answers only at 127.0.0.1 or localhost.")
        if request.scope["method"] in ("GET", "HEAD") and request.scope["path"] in self._shell:
            return None
        from_link = self._is_token(request.query_params.get("token"))
        is_foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not from_link
        if is_foreign or headers.get("origin", f"http://{host}") != f"http://{host}":
            return _refused(
                403, "The viewer answers only its own pages. Open the link that `histograph serve` printed."
            )
        if not (from_link or self._is_token(headers.get("authorization", "").removeprefix("Bearer "))):
            return _refused(
                401, "The token is missing or out of date. Open the link that `histograph serve` printed last."
            )
        if "transfer-encoding" in headers:
            return _refused(411, "Send the body with its Content-Length.")
        if int(headers.get("content-length", 0)) > MOST_UPLOAD_BYTES:
            return _refused(413, f"An upload may be {MOST_UPLOAD_BYTES >> 20} MB at most. Crop the image.")
        return None

    def _is_token(self, offered: str | None) -> bool:
        return secrets.compare_digest((offered or "").encode(errors="replace"), self._token.encode())


def _refused(status: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status)
