"""Serving one read-only page on loopback, to whoever knows its address."""

import secrets
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from hetsched.errors import HetschedError, UsageError
from hetsched.report import html

_SILENT_SECONDS = 10.0


def page_server(page: Callable[[], str], script: str, port: int) -> tuple[ThreadingHTTPServer, str]:
    """The server and its URL. Other users can reach loopback too, hence the token."""
    token = secrets.token_urlsafe(24)

    class Handler(BaseHTTPRequestHandler):
        timeout = _SILENT_SECONDS

        def do_GET(self) -> None:
            given = parse_qs(urlsplit(self.path).query).get("token", [""])[0]
            if not secrets.compare_digest(given.encode(), token.encode()):
                return self.send_error(
                    HTTPStatus.FORBIDDEN, explain="Use the whole address that was printed"
                )
            try:
                body = page().encode(errors="backslashreplace")
            except HetschedError as error:
                return self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, explain=str(error))
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.send_header("Content-Security-Policy", html.policy(script))
            self.send_header("Cache-Control", "no-store")
            self.send_header("Referrer-Policy", "no-referrer")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Requests carry the token."""

    try:
        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    except OSError as error:
        raise UsageError(
            f"Cannot listen on port {port}: {error.strerror}. Choose another with --port."
        ) from None
    return server, f"http://127.0.0.1:{server.server_port}/?token={token}"
