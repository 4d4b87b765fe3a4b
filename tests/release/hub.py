"""As much of the Hugging Face Hub as its clients need for one kernel repository, on loopback."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


def blob_id(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self, repo_id):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repo_id, self.url = repo_id, f"http://127.0.0.1:{self.server_port}"
        self.branches, self.commits, self.requests = {}, {}, 0
        self.commit("main", {})

    def commit(self, branch, files):
        sha = self.branches[branch] = blob_id(str(len(self.commits)).encode())
        self.commits[sha] = files
        return sha

    def resolve(self, revision):
        sha = self.branches.get(revision, revision)
        return sha, self.commits[sha]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def serve(self):
        self.server.requests += 1
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url, repo = urlsplit(self.path), f"/kernels/{self.server.repo_id}"
        self.query = url.query.lower()
        routes = {
            "/api/repos/create": self.create,
            f"/api{repo}/refs": self.refs,
            f"/api{repo}/branch/([^/]+)": self.branch,
            f"/api{repo}/preupload/[^/]+": self.preupload,
            f"/api{repo}/commit/([^/]+)": self.commit,
            f"/api{repo}/revision/([^/]+)": self.revision,
            f"/api{repo}/tree/([^/]+)/?(.*)": self.tree,
            f"{repo}/resolve/([^/]+)/(.+)": self.download,
        }
        for pattern, route in routes.items():
            if match := re.fullmatch(pattern, unquote(url.path)):
                return route(*match.groups())
        self.reply({"error": "not found"}, 404)

    do_GET = do_HEAD = do_POST = serve

    def reply(self, content, status=200, **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def create(self):
        self.reply({"url": f"{self.server.url}/kernels/{self.server.repo_id}"})

    def refs(self):
        branches = [
            {"name": name, "ref": f"refs/heads/{name}", "targetCommit": sha}
            for name, sha in self.server.branches.items()
        ]
        self.reply({"branches": branches, "tags": [], "converts": []})

    def branch(self, name):
        self.server.branches[name] = self.server.branches["main"]
        self.reply({})

    def preupload(self):
        files = json.loads(self.body)["files"]
        self.reply(
            {
                "files": [
                    {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False}
                    for f in files
                ]
            }
        )

    def commit(self, branch):
        files = dict(self.server.resolve(branch)[1])
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        sha = self.server.commit(branch, files)
        self.reply({"commitOid": sha, "commitUrl": f"{self.server.url}/commit/{sha}"})

    def revision(self, revision):
        sha, files = self.server.resolve(revision)
        self.reply(
            {
                "id": self.server.repo_id,
                "sha": sha,
                "siblings": [{"rfilename": name} for name in files],
            }
        )

    def tree(self, revision, folder):
        prefix, entries = folder and f"{folder}/", {}
        for path, content in self.server.resolve(revision)[1].items():
            if not path.startswith(prefix):
                continue
            child = prefix + path.removeprefix(prefix).partition("/")[0]
            if child == path or "recursive=true" in self.query:
                entries[path] = {"type": "file", "size": len(content), "oid": blob_id(content)}
            else:
                entries[child] = {"type": "directory", "oid": blob_id(child.encode())}
        self.reply([{"path": path, **entry} for path, entry in entries.items()])

    def download(self, revision, path):
        sha, files = self.server.resolve(revision)
        if path not in files:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        self.reply(files[path], ETag=f'"{blob_id(files[path])}"', X_Repo_Commit=sha)
