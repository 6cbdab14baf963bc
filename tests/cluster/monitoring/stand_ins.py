"""Small servers on loopback. The Grafana here follows Grafana's HTTP API docs, and is not Grafana."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def listening(answer, tls=None):
    """Yields the address. `answer(method, path, headers, body)` gives a status, JSON or text, and headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            status, content, *more = answer(self.command, self.path, self.headers, body and json.loads(body))
            is_text = isinstance(content, str)
            self.send_response(status)
            for header in (("content-type", "text/plain" if is_text else "application/json"), *more):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write((content if is_text else json.dumps(content)).encode())

        do_POST = do_PUT = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Grafana:
    TOKEN = "glsa_stand-in_0123"

    def __init__(self):
        self.folders, self.dashboards, self.writes = [], {}, []
        self.prefix, self.may_edit = "", True

    def __call__(self, method, path, headers, body):
        if headers["authorization"] != f"Bearer {self.TOKEN}":
            return 401, {"message": "Unauthorized"}
        if method == "POST":
            self.writes.append(path)
            if not self.may_edit:
                return 403, {"message": "Access denied"}
        route = path.removeprefix(f"{self.prefix}/api/").split("/")
        match method, route:
            case "GET", ["folders"]:
                return 200, self.folders
            case "POST", ["folders"]:
                return self.add_folder(body["title"])
            case "GET", ["dashboards", "uid", uid] if uid in self.dashboards:
                return 200, self.dashboards[uid]
            case "POST", ["dashboards", "db"]:
                return self.save(body["dashboard"], body.get("folderUid", ""), body.get("overwrite", False))
        return 404, {"message": "Not found"}

    def add_folder(self, title):
        if any(folder["title"] == title for folder in self.folders):
            return 409, {"message": "Folder already exists"}
        self.folders.append({"id": len(self.folders) + 1, "uid": f"f{len(self.folders)}", "title": title})
        return 200, self.folders[-1]

    def save(self, dashboard, folder_uid, overwrite):
        uid = dashboard["uid"]
        before = self.dashboards.get(uid, {"dashboard": {"id": len(self.dashboards) + 1, "version": 0}})
        number, version = before["dashboard"]["id"], before["dashboard"]["version"]
        if len(uid) > 40 or folder_uid not in ("", *(folder["uid"] for folder in self.folders)):
            return 400, {"message": "Invalid fields"}
        if version and dashboard.get("version") != version and not overwrite:
            return 412, {
                "message": "The dashboard has been changed by someone else",
                "status": "version-mismatch",
            }
        self.dashboards[uid] = {
            "dashboard": dashboard | {"id": number, "version": version + 1},
            "meta": {"folderUid": folder_uid, "provisioned": False},
        }
        return 200, {
            "id": number,
            "uid": uid,
            "url": f"/d/{uid}",
            "status": "success",
            "version": version + 1,
        }
