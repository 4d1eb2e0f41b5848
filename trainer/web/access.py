"""Lets in only those who have the printed address, or who know the password."""

import base64
import hmac
import secrets
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# The page fetches nothing from elsewhere, and no other site can frame it.
_CONTENT_SECURITY_POLICY = (
    "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'self'"
)


@dataclass(frozen=True)
class Credentials:
    """The secret that a request must carry, and the host that the server listens on."""

    host: str
    password: str = ""  # If there is one, it takes the place of the token.
    token: str = field(default_factory=lambda: secrets.token_hex(24))

    def url(self, port: int) -> str:
        """Returns the address to open, which holds the token unless there is a password."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        origin = f"http://{host}:{port}"
        return origin if self.password else f"{origin}/?token={self.token}"


class AccessMiddleware:
    """Refuses every request that lacks the credentials, or that comes from another site's page."""

    def __init__(self, app: ASGIApp, credentials: Credentials) -> None:
        self._app = app
        self._credentials = credentials
        self._local_hostnames = {credentials.host, "localhost", "127.0.0.1", "::1"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        request = HTTPConnection(scope)
        hostname, port = _hostname_and_port(request.headers)
        token = self._credentials.token
        cookie = f"rondine-token-{port}"  # A browser does not keep ports' cookies apart.
        url_has_token = _matches(request.query_params.get("token", ""), token)
        has_token = url_has_token or _matches(request.cookies.get(cookie, ""), token)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.append("Content-Security-Policy", _CONTENT_SECURITY_POLICY)
                if url_has_token:  # The page's own requests do not repeat the token.
                    value = f"{cookie}={token}; Path=/; HttpOnly; SameSite=Strict"
                    headers.append("Set-Cookie", value)
            await send(message)

        refusal = self._refusal(request.headers, hostname, has_token)
        return await (refusal or self._app)(scope, receive, send_with_headers)

    def _refusal(self, headers: Headers, hostname: str | None, has_token: bool) -> Response | None:
        """Returns the response that turns a request away, or None if it may pass."""
        if "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host"):
            return PlainTextResponse("Other sites may not use this page.", 403)
        password = self._credentials.password
        if password:
            if not hmac.compare_digest(_basic_auth_password(headers), password.encode()):
                challenge = {"WWW-Authenticate": 'Basic realm="Rondine", charset="UTF-8"'}
                return PlainTextResponse("Give any user name, and the password.", 401, challenge)
        elif hostname not in self._local_hostnames:  # Any site can point its name at loopback.
            return PlainTextResponse("Open this page as localhost, or give it a password.", 403)
        elif not has_token:
            return PlainTextResponse(
                "Open the whole address that rondine-ui printed. Its token is new at each start.",
                403,
            )
        return None


def _matches(given: str, secret: str) -> bool:
    """Compares in constant time. `compare_digest` would raise for text that is not ASCII."""
    return given.isascii() and hmac.compare_digest(given, secret)


def _basic_auth_password(headers: Headers) -> bytes:
    try:
        user_and_password = base64.b64decode(headers.get("authorization", "")[len("Basic ") :])
    except ValueError:
        return b""
    return user_and_password.partition(b":")[2]


def _hostname_and_port(headers: Headers) -> tuple[str | None, int | None]:
    try:
        host = urlsplit(f"//{headers.get('host', '')}")
        return host.hostname, host.port
    except ValueError:
        return None, None
