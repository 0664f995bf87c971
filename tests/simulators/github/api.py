"""The repository octo/repo on loopback: the REST calls that the action makes, and git."""

import base64
import gzip
import io
import itertools
import json
import os
import re
import subprocess
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

REPOSITORY, FORK, PULL_REQUEST = "octo/repo", "someone/repo", 7
REPOSITORY_ID, FORK_ID = 1, 2
WORKFLOW_TOKEN, PERSONAL_TOKEN, READ_ONLY_TOKEN = "ghs_workflow", "ghp_personal", "ghs_readonly"
_BOT = {"login": "github-actions[bot]", "type": "Bot"}
_USERS = {
    WORKFLOW_TOKEN: _BOT,
    READ_ONLY_TOKEN: _BOT,
    PERSONAL_TOKEN: {"login": "maintainer", "type": "User"},
}
_REFUSED = 403, {"message": "Resource not accessible by integration"}
_NOT_FOUND = 404, {"message": "Not Found"}


def pull_request_data(head_repository, sha, number=PULL_REQUEST, branch="topic"):
    head = {"sha": sha, "ref": branch, "repo": {"full_name": head_repository}}
    return {"number": number, "head": head, "base": {"ref": "main"}}


def _page(items, query):
    size, page = min(100, int(query.get("per_page", 30))), int(query.get("page", 1))
    return items[size * (page - 1) : size * page]


class GitHubServer:
    """`folder` holds the git repositories, by their full names."""

    def __init__(self, folder):
        self.folder = folder
        self.comments, self.statuses, self.artifacts = [], [], []
        self.pull_requests = {}
        # The refs of the merge queue's branches.
        self.queue = []
        # Whether git needs a token.
        self.is_private = True
        # Paths that hold one of these keys are answered with its HTTP status.
        self.failing = {}
        # So many posts of a comment take effect, and are answered with an error.
        self.lost_answers = 0
        self._ids = itertools.count(1)

    def __enter__(self):
        answer = self._answer

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers["Content-Length"] or 0))
                status, reply, *more = answer(self.command, urlsplit(self.path), self.headers, body)
                self.send_response(status)
                for name, value in more:
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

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

    def add_artifact(self, name, files, branch, from_fork=False):
        number = next(self._ids)
        run = {
            "repository_id": REPOSITORY_ID,
            "head_repository_id": FORK_ID if from_fork else REPOSITORY_ID,
            "head_branch": branch,
        }
        when = {"created_at": f"2026-01-01T00:{number // 60:02}:{number % 60:02}Z"}
        listed = {"id": number, "name": name, "expired": False, "workflow_run": run, **when}
        self.artifacts.append({**listed, "files": files})
        return self.artifacts[-1]

    def _answer(self, method, url, headers, body):
        for part, status in self.failing.items():
            if part in url.path:
                return status, {"message": "As the test asks"}
        if url.path.endswith(("/info/refs", "/git-upload-pack")):
            return self._git(method, url, headers, body)
        if url.path.startswith("/storage/"):
            return self._archive(int(url.path.rpartition("/")[2]))
        token = headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in _USERS:
            return 401, {"message": "Bad credentials"}
        if url.path == "/user":
            return (200, _USERS[token]) if token == PERSONAL_TOKEN else _REFUSED
        if found := re.fullmatch(r"/repos/([^/]+/[^/]+)", url.path):
            return 200, {"fork": found[1] == FORK}
        if method != "GET" and token == READ_ONLY_TOKEN:
            return _REFUSED
        path = url.path.removeprefix(f"/repos/{REPOSITORY}/").split("/")
        query = {name: value for name, (value,) in parse_qs(url.query).items()}
        if method == "GET":
            return self._get(path, query)
        return self._write(method, path, json.loads(body), _USERS[token])

    def _get(self, path, query):
        match path:
            case ["issues", number, "comments"] if int(number) == PULL_REQUEST:
                return 200, _page(self.comments, query)
            case ["pulls", number] if int(number) in self.pull_requests:
                return 200, self.pull_requests[int(number)]
            case ["git", "matching-refs", *prefix]:
                start = "/".join(["refs", *prefix])
                return 200, [{"ref": ref} for ref in self.queue if ref.startswith(start)]
            case ["actions", "artifacts"]:
                named = [each for each in self.artifacts if each["name"] == query["name"]]
                return 200, {"total_count": len(named), "artifacts": _page(named[::-1], query)}
            case ["actions", "artifacts", number, "zip"]:
                return 302, b"", ("Location", f"{self.url}/storage/{number}")
        return _NOT_FOUND

    def _write(self, method, path, body, user):
        if len(body.get("body", "")) > 65536 or len(body.get("description", "")) > 140:
            return 422, {"message": "Validation Failed"}
        match method, path:
            case "POST", ["statuses", sha]:
                assert body["state"] in ("error", "failure", "pending", "success")
                self.statuses.append({"sha": sha, **body})
                return 201, body
            case "POST", ["issues", number, "comments"] if int(number) == PULL_REQUEST:
                added = self.add(body["body"], user)
                self.lost_answers -= 1
                return (502, {}) if self.lost_answers >= 0 else (201, added)
            case "PATCH", ["issues", "comments", number]:
                (comment,) = (each for each in self.comments if each["id"] == int(number))
                comment["body"] = body["body"]
                return 200, comment
        return _NOT_FOUND

    def _archive(self, number):
        (artifact,) = (each for each in self.artifacts if each["id"] == number)
        if artifact["expired"]:
            return 410, {"message": "Artifact has expired"}
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w") as archive:
            for name, text in artifact["files"].items():
                archive.writestr(name, text)
        return 200, data.getvalue()

    def _git(self, method, url, headers, body):
        """git's own server for its smart HTTP protocol."""
        login = base64.b64decode(headers.get("Authorization", "")[len("basic ") :]).decode()
        if self.is_private and login.removeprefix("x-access-token:") not in _USERS:
            return 401, b"", ("WWW-Authenticate", 'Basic realm="GitHub"')
        request = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": headers.get("Git-Protocol", ""),
            "REQUEST_METHOD": method,
            "PATH_INFO": url.path,
            "QUERY_STRING": url.query,
            "CONTENT_TYPE": headers.get("Content-Type", ""),
        }
        body = gzip.decompress(body) if headers.get("Content-Encoding") == "gzip" else body
        done = subprocess.run(["git", "http-backend"], input=body, env=request, capture_output=True)
        head, _, reply = done.stdout.partition(b"\r\n\r\n")
        fields = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return int(fields.pop("Status", "200")[:3]), reply, *fields.items()
