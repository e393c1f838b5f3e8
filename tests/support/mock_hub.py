"""A hub on loopback that serves one model folder and one data set, and can be made to stall or fail."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote

NAME, COMMIT = "mock/tiny", "ab" * 20
DATASET = "mock/SomeTexts"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, name = self.server, self.path.rpartition("/")[2]
        hub.requests.append(self.path)
        if hub.hangs:
            hub.closing.wait()
        elif hub.failures.get(name):
            hub.failures[name] -= 1
            self._answer(503)
        elif f"/datasets/{DATASET}" in self.path:
            self._answer_for_dataset()
        elif self.path.startswith(f"/{NAME}/resolve/") and (hub.folder / name).is_file():
            data = (hub.folder / name).read_bytes()
            self._answer(200, data, ETag=f'"{hashlib.sha1(data).hexdigest()}"')
        elif self.path.partition("?")[0] == f"/api/models/{NAME}":
            self._answer(200, f'{{"id": "{NAME}", "sha": "{COMMIT}"}}'.encode())
        else:
            self._answer(404, **{"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_POST = do_GET

    def _answer_for_dataset(self):
        rest = unquote(self.path.partition("?")[0]).partition(DATASET)[2]
        _, action, revision, name = [*rest.split("/", 3), "", "", ""][:4]
        commit = self.server.branches.get(revision or "main", revision)
        files, headers = self.server.commits.get(commit), {"X-Repo-Commit": commit}
        if files is None:
            self._answer(404, **{"X-Error-Code": "RevisionNotFound"})
        elif action in ("", "revision"):
            self._answer(200, json.dumps({"id": DATASET, "sha": commit}).encode())
        elif action == "paths-info" or (action == "tree" and not name):
            form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
            listed = [
                {
                    "type": "file",
                    "path": path,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for path, data in files.items()
                if path in form.get("paths", files)
            ]
            self._answer(200, json.dumps(listed).encode())
        elif action == "resolve" and name in files:
            self._answer(
                200, files[name], ETag=f'"{hashlib.sha1(files[name]).hexdigest()}"', **headers
            )
        else:
            self._answer(404, **{"X-Error-Code": "EntryNotFound"}, **headers)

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
    """`failures` says how often each file still fails.

    The data set has the files of each commit in `commits`, and the commit of each of its `branches`.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.folder, hub.requests, hub.failures, hub.hangs = Path(folder), [], {}, False
        hub.commits, hub.branches = {}, {}
        hub.closing, hub.url = threading.Event(), f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.closing.set()
        hub.shutdown()
