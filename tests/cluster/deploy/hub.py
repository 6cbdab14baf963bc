"""A stand-in for the model hub, written from what its client asks. It serves each folder under a root.

    python -m tests.cluster.deploy.hub ROOT ADDRESS PORT

Every model is gated by TOKEN, and `main` is the commit in ROOT/main. Whole files sent are noted in ROOT/sent.
"""

import hashlib
import json
import re
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

TOKEN = "hf_sesame0123456789012345678901234567"
COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        root, path = self.server.root, self.path.partition("?")[0]
        match = re.fullmatch(r"(?:/api/models)?/(\w+)/(\w+)(?:/(tree|revision|resolve)/(\w+)/?(.*))?", path)
        if not match:
            return self.answer(404)
        owner, name, kind, revision, file = match.groups()
        main = (root / "main").read_text() if (root / "main").exists() else COMMIT
        commit, files = revision if len(revision or "") == 40 else main, sorted((root / name).iterdir())
        if kind == "tree":
            listing = [
                {"type": "file", "path": f.name, "size": f.stat().st_size, "oid": _tag(f)} for f in files
            ]
            return self.answer(200, json.dumps(listing).encode())
        if kind != "resolve":
            about = {
                "id": f"{owner}/{name}",
                "sha": commit,
                "siblings": [{"rfilename": f.name} for f in files],
            }
            return self.answer(200, json.dumps(about).encode())
        if self.headers.get("authorization") != f"Bearer {TOKEN}":
            return self.answer(401, **{"x-error-code": "GatedRepo"})
        if self.command == "GET":
            with (root / "sent").open("a") as sent:
                print(self.client_address[0], name, file, file=sent)
        source = root / name / file
        return self.answer(200, source.read_bytes(), etag=f'"{_tag(source)}"', **{"x-repo-commit": commit})

    do_HEAD = do_GET

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"content-length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _tag(path):
    return hashlib.sha1(path.read_bytes()).hexdigest()


def server(root, address="127.0.0.1", port=0):
    hub = ThreadingHTTPServer((address, int(port)), Hub)
    hub.root = Path(root)
    return hub


if __name__ == "__main__":
    server(*sys.argv[1:]).serve_forever()
