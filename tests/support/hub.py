"""A stand-in for the Hugging Face Hub on loopback, with as much of its API as models need."""

import base64
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?")
_FILE = re.compile(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")
_COMMIT = "0" * 40


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, value, status=200, error=None):
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        self.wfile.write(data)

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlsplit(self.path).path)
        if not (match := _API.fullmatch(path) or _FILE.fullmatch(path)):
            return self.reply({}, 200 if path == "/api/validate-yaml" else 404)
        name, action, revision, inside = match.groups()
        if name not in self.server.repositories or self.headers["Authorization"] != "Bearer token":
            return self.reply({}, 404, "RepoNotFound")
        if (files := self.server.repositories[name].get(revision or "main")) is None:
            return self.reply({}, 404, "RevisionNotFound")
        if action == "resolve":
            start, end = re.findall(r"\d+", self.headers["Range"] or f"0-{len(files[inside])}")
            return self.reply(files[inside][int(start) : int(end) + 1], 206 if self.headers["Range"] else 200)
        if action == "tree":
            listed = [{"type": "file", "path": each, "size": len(files[each]), "oid": each} for each in files]
            return self.reply({}, 404, "EntryNotFound") if inside else self.reply(listed)
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [each | modes for each in json.loads(body)["files"]]})
        if action == "commit":
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            url = f"http://{self.headers['Host']}/{name}/commit/{_COMMIT}"
            return self.reply({"commitUrl": url, "commitOid": _COMMIT})
        return self.reply({"id": name, "sha": _COMMIT})

    do_GET = do_POST = answer


@contextmanager
def hub(repositories, home):
    """Serves private repositories, given as {name: {revision: {file: bytes}}}. Yields the environment."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories = repositories
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        try:
            yield {
                "HF_ENDPOINT": endpoint,
                "HF_HOME": str(home),
                "HF_TOKEN": "token",
                "NO_PROXY": "127.0.0.1",
            }
        finally:
            server.shutdown()
