"""A model hub on the loopback interface, which serves folders as the commits of one repository."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPOSITORY = "someone/model"
_PATH = re.compile(rf"(?:/api/models)?/{REPOSITORY}(?:/(revision|tree|resolve)/([^/?]+)/?([^?]*))?")


def commit_of(branch):
    return hashlib.sha1(branch.encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        match = _PATH.match(self.path)
        if not match:
            return self._reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        kind, revision, name = match.groups()
        branch = next((each for each in self.server.branches if (revision or "main") in (each, commit_of(each))), None)
        if branch is None:
            return self._reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        folder = self.server.branches[branch]
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        digests = {path: hashlib.sha1(data).hexdigest() for path, data in files.items()}
        if kind == "resolve":
            return self._reply(200, files[name], {"X-Repo-Commit": commit_of(branch), "ETag": digests[name]})
        if kind == "tree":
            answer = [{"type": "file", "path": path, "size": len(files[path]), "oid": digests[path]} for path in files]
        else:
            answer = {"id": REPOSITORY, "sha": commit_of(branch), "siblings": [{"rfilename": path} for path in files]}
        self._reply(200, json.dumps(answer).encode(), {})

    do_HEAD = do_GET

    def _reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def fake_hub(cache, **branches):
    """Yields the variables that point a process to it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.branches = branches
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": str(cache),
                "HF_HUB_OFFLINE": "0",
            }
        finally:
            server.shutdown()
