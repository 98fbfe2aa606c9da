"""Who may talk to the viewer. These are patient images."""

import re
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MOST_UPLOAD_BYTES = 32 << 20
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost)(:\d{1,5})?")  # any port, for the near end of an SSH tunnel
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Guard:
    """The token comes in the link, as a bearer token, or in the cookie that the link sets."""

    def __init__(self, app: ASGIApp, token: str, port: int) -> None:
        self._app, self._token, self._cookie = app, token, f"histograph-{port}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        from_link = self._is_token(request.query_params.get("token"))

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if from_link and refusal is None:
                    headers.append("Set-Cookie", f"{self._cookie}={self._token}; HttpOnly; SameSite=Strict; Path=/")
            await send(message)

        refusal = self._refusal(request, from_link)
        await (refusal or self._app)(scope, receive, send_with_headers)

    def _refusal(self, request: HTTPConnection, from_link: bool) -> Response | None:
        headers, host = request.headers, request.headers.get("host", "")
        if not _LOOPBACK.fullmatch(host):
            return _refused(403, "The viewer answers only at 127.0.0.1 or localhost.")
        is_foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not from_link
        if is_foreign or headers.get("origin", f"http://{host}") != f"http://{host}":
            return _refused(
                403, "The viewer answers only its own pages. Open the link that `histograph serve` printed."
            )
        offered = headers.get("authorization", "").removeprefix("Bearer "), request.cookies.get(self._cookie)
        if not (from_link or any(map(self._is_token, offered))):
            return _refused(401, "Open the link that `histograph serve` printed, with its token.")
        if "transfer-encoding" in headers:
            return _refused(411, "Send the body with its Content-Length.")
        if int(headers.get("content-length", 0)) > MOST_UPLOAD_BYTES:
            return _refused(413, f"An upload may be {MOST_UPLOAD_BYTES >> 20} MB at most. Crop the image.")
        return None

    def _is_token(self, offered: str | None) -> bool:
        return secrets.compare_digest((offered or "").encode(errors="replace"), self._token.encode())


def _refused(status: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status)
