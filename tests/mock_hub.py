"""A hub on loopback that serves one model folder, and can be made to stall or fail."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

NAME, COMMIT = "mock/tiny", "ab" * 20


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, name = self.server, self.path.rpartition("/")[2]
        hub.requests.append(self.path)
        if hub.hangs:
            hub.closing.wait()
        elif hub.failures.get(name):
            hub.failures[name] -= 1
            self._answer(503)
        elif self.path.startswith(f"/{NAME}/resolve/") and (hub.folder / name).is_file():
            data = (hub.folder / name).read_bytes()
            self._answer(200, data, ETag=f'"{hashlib.sha1(data).hexdigest()}"')
        elif self.path.partition("?")[0] == f"/api/models/{NAME}":
            self._answer(200, f'{{"id": "{NAME}", "sha": "{COMMIT}"}}'.encode())
        else:
            self._answer(404, **{"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def _answer(self, status, data=b"", **headers):
        self.send_response(status)
        for name, value in {
            "Content-Length": len(data),
            "X-Repo-Commit": COMMIT,
            **headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    """`failures` says how often each file still fails, with "" for the front page."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.folder, hub.requests, hub.failures, hub.hangs = Path(folder), [], {}, False
        hub.closing, hub.url = threading.Event(), f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.closing.set()
        hub.shutdown()
