"""A simulated Hugging Face hub and a plain web server, both on loopback. They note each request, and fail on demand."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.ranks import Job, command


class Server(ThreadingHTTPServer):
    """`faults` are (pattern, status, headers): each answers the next request whose path matches, and is used up."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address, self.requests, self.faults = f"http://127.0.0.1:{self.server_port}", [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, *arguments):
        """A client may hang up early."""


class Website(Server):
    """`files` are by their paths. The query is not looked at."""

    def __init__(self):
        super().__init__()
        self.files, self.etags = {}, True

    def answer(self, path, query):
        if (content := self.files.get(path)) is None:
            return 404, {}, b""
        tag = {"ETag": f'"{_sha(content)}"'} if self.etags else {"Last-Modified": "Mon, 05 Jan 2026 10:00:00 GMT"}
        return 200, tag, content


class Hub(Server):
    def __init__(self):
        super().__init__()
        self._repositories = {}

    def push(self, repository, files, branch="main"):
        """A commit on top of the branch. `repository` is org/name or datasets/org/name; `files` may be a folder."""
        if isinstance(files, Path):
            files = {path.name: path.read_bytes() for path in files.iterdir()}
        revisions = self._repositories.setdefault(repository, {})
        commit = _sha(f"{repository} {len(revisions)}".encode())
        revisions[branch] = revisions[commit] = (commit, revisions.get(branch, ("", {}))[1] | files)
        return commit

    def api_calls(self):
        return [path for _, path in self.requests if path.startswith("/api/")]

    def answer(self, path, query):
        api = re.fullmatch(r"/api/(?:models/|(?=datasets/))((?:datasets/)?[^/]+/[^/]+)(?:/(\w+)/([^/]+)(/.*)?)?", path)
        found = api or re.fullmatch(r"/((?:datasets/)?[^/]+/[^/]+)/(resolve)/([^/]+)(/.*)", path)
        if not found or found[1] not in self._repositories:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if (revision := self._repositories[found[1]].get(unquote(found[3] or "main"))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        (commit, files), name = revision, unquote(found[4] or "").strip("/")
        missing = 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        if found[2] == "resolve" and name in files:
            return 200, {"ETag": f'"{_sha(files[name])}"', "X-Repo-Commit": commit}, files[name]
        if found[2] == "resolve":
            return missing
        if found[2] != "tree":
            about = {"id": found[1].removeprefix("datasets/"), "sha": commit, "tags": []}
            return 200, {}, json.dumps(about | {"siblings": [{"rfilename": one} for one in files]}).encode()
        folders = {str(parent) for one in files for parent in Path(one).parents[:-1]}
        deep = query.get("recursive", [""])[0].lower() == "true"
        entries = [
            {"type": "file" if one in files else "directory", "path": one}
            | {"size": len(files.get(one, b"")), "oid": _sha(files.get(one, b""))}
            for one in sorted({*files, *folders})
            if os.path.dirname(one) == name or (deep and one.startswith(name + "/" * bool(name)))
        ]
        return (200, {}, json.dumps(entries).encode()) if entries else missing

    def run(self, home, ranks, *argv, offline=False, main=command, more=()):
        """The command on forked ranks, which know no other hub and keep their caches in `home`."""
        env = {"HF_ENDPOINT": self.address, "HF_HOME": home, "HF_HUB_OFFLINE": int(offline)}
        env |= {"HF_UPDATE_DOWNLOAD_COUNTS": 0, "HF_HUB_DISABLE_TELEMETRY": 1, "HF_HUB_DISABLE_XET": 1}
        return Job(ranks, _with_this_hub, main, [str(arg) for arg in argv], *more, env=env).wait()


def _with_this_hub(main, *arguments):
    """These libraries read the variables as they were imported, before the fork."""
    import datasets
    from huggingface_hub import constants, hf_api

    address, home, offline = os.environ["HF_ENDPOINT"], os.environ["HF_HOME"], os.environ["HF_HUB_OFFLINE"] == "1"
    constants.HUGGINGFACE_CO_URL_TEMPLATE = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    constants.ENDPOINT = hf_api.api.endpoint = datasets.config.HF_ENDPOINT = address
    constants.HF_HOME, constants.HF_HUB_CACHE, constants.HF_TOKEN_PATH = home, f"{home}/hub", f"{home}/token"
    constants.HF_HUB_DISABLE_TELEMETRY = True
    constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = offline
    datasets.config.HF_DATASETS_CACHE, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = Path(home, "datasets"), False
    main(*arguments)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, server = urlsplit(self.path), self.server
        server.requests.append((self.command, url.path))
        if fault := next((one for one in server.faults if re.search(one[0], f"{self.command} {url.path}")), None):
            server.faults.remove(fault)
            status, headers, body = *fault[1:], b""
        else:
            status, headers, body = server.answer(url.path, parse_qs(url.query))
        if status == 200 and (part := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            start, size = int(part[1]), len(body)
            status, body = 206, body[start : int(part[2] or size) + 1]
            headers = headers | {"Content-Range": f"bytes {start}-{start + len(body) - 1}/{size}"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def _sha(content):
    return hashlib.sha1(content).hexdigest()
