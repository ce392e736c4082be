"""Serves the page on loopback. It answers only GET, and runs nothing that the store holds unless it is trusted.

Every user of the machine can reach loopback, so each question about the store must carry the server's token. It is in
the address and not in a cookie, which a browser would also send to every other port of this host.
"""

import secrets
from collections import deque
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from urllib.parse import parse_qsl, urlsplit

import msgspec

from dawn_dist.artifacts.store import Store
from dawn_dist.errors import DawnError, UsageError
from dawn_dist.inspect.jobs import StoredJob
from dawn_dist.inspect.page.views import VIEWS, Query

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_RECENT_JOBS = 4
_HOSTS = ("127.0.0.1", "localhost")
# Even if a name in a store were taken for markup, it could load and run nothing.
_POLICY = "default-src 'self'; img-src data:; frame-ancestors 'none'"
_USE_PRINTED_ADDRESS = "Open the whole address that `dawn serve` printed. Its token is a new one at each start."


class Server(ThreadingHTTPServer):
    def __init__(self, store: Store, port: int, *, trust: bool = False) -> None:
        """With port 0 the system chooses one."""
        self.store, self.trust = store, trust
        self.token = secrets.token_urlsafe(24)
        self.recent: deque[StoredJob] = deque(maxlen=_RECENT_JOBS)
        self.files = {f"/{file.name}": file for file in resources.files(__package__).joinpath("static").iterdir()}
        try:
            super().__init__((_HOSTS[0], port), _Handler)
        except OSError as error:
            raise UsageError(f"cannot listen on port {port}: {error.strerror}; choose another with --port") from None

    @property
    def url(self) -> str:
        return f"http://{_HOSTS[0]}:{self.server_port}/?token={self.token}"


class _Handler(BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        parts = urlsplit(self.path)
        path = "/index.html" if parts.path == "/" else parts.path
        given = dict(parse_qsl(parts.query))
        # Another site can point a name of its own at this address, and would then be allowed to read the answers.
        if self.headers.get("Host", "").partition(":")[0] not in _HOSTS:
            self._json({"error": _USE_PRINTED_ADDRESS}, HTTPStatus.FORBIDDEN)
        elif file := self.server.files.get(path):
            self._send(file.read_bytes(), _TYPES[path.rpartition(".")[2]], HTTPStatus.OK)
        elif not secrets.compare_digest(given.pop("token", "").encode(), self.server.token.encode()):
            self._json({"error": _USE_PRINTED_ADDRESS}, HTTPStatus.FORBIDDEN)
        elif view := VIEWS.get(path):
            try:
                query = Query(self.server.store, given, self.server.recent, self.server.trust)
                self._json(view(query), HTTPStatus.OK)
            except DawnError as error:
                self._json({"error": str(error)}, HTTPStatus.BAD_REQUEST)
        else:
            self._json({"error": "there is no such page"}, HTTPStatus.NOT_FOUND)

    def log_message(self, *_: object) -> None:
        pass

    def _json(self, answer: object, status: HTTPStatus) -> None:
        self._send(msgspec.json.encode(answer), "application/json", status)

    def _send(self, body: bytes, kind: str, status: HTTPStatus) -> None:
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Content-Security-Policy", _POLICY)
            self.send_header("X-Content-Type-Options", "nosniff")
            self.send_header("Referrer-Policy", "no-referrer")
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            self.wfile.write(body)
