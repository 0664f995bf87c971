"""The comments of pull request 7 in octo/repo, on loopback."""

import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

REPOSITORY, PULL_REQUEST = "octo/repo", 7
WORKFLOW_TOKEN, PERSONAL_TOKEN, READ_ONLY_TOKEN = "ghs_workflow", "ghp_personal", "ghs_readonly"
_BOT = {"login": "github-actions[bot]", "type": "Bot"}
_USERS = {
    WORKFLOW_TOKEN: _BOT,
    READ_ONLY_TOKEN: _BOT,
    PERSONAL_TOKEN: {"login": "maintainer", "type": "User"},
}
_ISSUES = f"/repos/{REPOSITORY}/issues"
_REFUSED = 403, {"message": "Resource not accessible by integration"}


class CommentsApi:
    def __init__(self):
        self.comments = []
        # So many posts take effect, and are answered with an error.
        self.lost_answers = 0
        self._ids = itertools.count(1)

    def __enter__(self):
        answer = self._answer

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
                token = self.headers["Authorization"].removeprefix("Bearer ")
                status, reply = answer(self.command, urlsplit(self.path), token, body.get("body"))
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

            do_POST = do_PATCH = do_GET

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()

    @property
    def bodies(self):
        return [comment["body"] for comment in self.comments]

    def add(self, body, user=None):
        user = user or {"login": "stranger", "type": "User"}
        self.comments.append({"id": next(self._ids), "body": body, "user": user})
        return self.comments[-1]

    def _answer(self, method, url, token, body):
        if token not in _USERS:
            return 401, {"message": "Bad credentials"}
        if url.path == "/user":
            return (200, _USERS[token]) if token == PERSONAL_TOKEN else _REFUSED
        if method != "GET" and token == READ_ONLY_TOKEN:
            return _REFUSED
        if method != "GET" and len(body) > 65536:
            return 422, {"message": "Body is too long (maximum is 65536 characters)"}
        if (method, url.path) == ("GET", f"{_ISSUES}/{PULL_REQUEST}/comments"):
            query = {name: int(value) for name, (value,) in parse_qs(url.query).items()}
            size, page = min(100, query.get("per_page", 30)), query.get("page", 1)
            return 200, self.comments[size * (page - 1) : size * page]
        if (method, url.path) == ("POST", f"{_ISSUES}/{PULL_REQUEST}/comments"):
            added = self.add(body, _USERS[token])
            self.lost_answers -= 1
            return (502, {}) if self.lost_answers >= 0 else (201, added)
        for comment in self.comments:
            if (method, url.path) == ("PATCH", f"{_ISSUES}/comments/{comment['id']}"):
                comment["body"] = body
                return 200, comment
        return 404, {"message": "Not Found"}
