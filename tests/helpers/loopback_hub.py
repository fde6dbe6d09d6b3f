"""A mock Hugging Face Hub on a loopback port, with the endpoints that huggingface_hub and datasets use."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_loopbackSecretToken"
USER_NAME = "me"
# The groups are the repository id, the endpoint, the revision and the file path.
REPOSITORY_PATH_PATTERN = r"/(?:api/(?:models/)?)?((?:datasets/)?[^/]+/[^/]+)(?:/([^/]+)/?([^/]*)/?(.*))?"


class MockRepository:
    """A repository whose commits each map file names to contents."""

    def __init__(self, files=None, private=False, writable=True, gated=False):
        self.private = private
        self.writable = writable
        self.gated = gated  # the metadata is readable, and the files are not
        self.refs = {}  # a tag or a branch other than main -> commit hash
        self.commits = {}
        self.commit({".gitattributes": b"*.safetensors filter=lfs\n"} | (files or {}))

    def commit(self, files):
        self.head = hashlib.sha1(repr((len(self.commits), id(self), files)).encode()).hexdigest()
        self.files = files
        self.commits[self.head] = files

    def resolve_commit(self, revision):
        return revision if revision in self.commits else self.head

    def get_files(self, revision):
        return self.commits.get(revision, self.files)


class MockHubServer(ThreadingHTTPServer):
    """The server. Tests set `repos`, inject `faults`, and inspect `requests`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), MockHubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.stalls_released = threading.Event()
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.repos = {}  # "owner/name" or "datasets/owner/name" -> Repo
        self.requests = []
        self.faults = {}  # path substring -> a status, (status, headers), "drop", or "stall" for no response
        self.stalls_released.set()
        self.stalls_released = threading.Event()
        self.on_request = lambda path: None
        self.commit_response_fault = None  # a fault that follows an applied commit
        self.on_commit = lambda files: None


def build_tree_entries(files):
    return [
        {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        for name, content in files.items()
    ]


class MockHubHandler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def send_reply(self, status, body=None, **headers):
        """Send `body` as bytes or JSON. Underscores in header names become hyphens."""
        if not isinstance(body, bytes):
            body = json.dumps({} if body is None else body).encode()
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_fault(self, fault):
        if fault == "stall":
            self.server.stalls_released.wait()
        elif isinstance(fault, tuple):
            status, headers = fault
            self.send_reply(status, **headers)
        elif fault != "drop":
            self.send_reply(fault, {"error": "refused", "url": self.server.url})

    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append(f"{self.command} {path}")
        hub.on_request(path)
        for path_substring, fault in hub.faults.items():
            if path_substring in path:
                return self.send_fault(fault)
        is_authenticated = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if path == "/api/validate-yaml":
            return self.validate_metadata(json.loads(body)["content"])
        if path == "/api/repos/create":
            return self.create_repository(json.loads(body)) if is_authenticated else self.send_reply(401)
        match = re.fullmatch(REPOSITORY_PATH_PATTERN, path)
        repo = hub.repos.get(match[1]) if match else None
        if repo is None or (repo.private and not is_authenticated):
            return self.send_reply(404, X_Error_Code="RepoNotFound")
        repo_id, endpoint, revision, file_path = match.groups()
        if endpoint == "revision" and file_path:  # a ref such as refs/pr/1
            revision = f"{revision}/{file_path}"
        revision = repo.refs.get(revision, revision)
        if endpoint == "revision" and revision not in ("main", *repo.commits):
            return self.send_reply(404, X_Error_Code="RevisionNotFound")
        if endpoint == "resolve" and repo.gated:
            return self.send_reply(403 if is_authenticated else 401, X_Error_Code="GatedRepo")
        endpoint_handlers = {
            "auth-check": self.check_access,
            "revision": self.send_repository_info,
            "tree": self.send_tree,
            "paths-info": self.send_paths_info,
            "resolve": self.send_file,
            "preupload": self.send_upload_modes,
            "commit": self.apply_commit,
        }
        return endpoint_handlers[endpoint or "revision"](repo_id, repo, revision, file_path, body)

    do_HEAD = do_POST = do_GET  # noqa: N815 - http.server dispatches on these names

    def validate_metadata(self, card_text):
        if re.search(r"^license: (?!(mit|apache-2.0|other|cc-.*)$)", card_text, re.M):
            return self.send_reply(400, {"errors": [{"message": '"license" must be one of'}]})
        return self.send_reply(200)

    def create_repository(self, request):
        repo_id = f"{request.get('organization') or USER_NAME}/{request['name']}"
        if not repo_id.startswith(f"{USER_NAME}/"):
            return self.send_reply(403, {"error": "no rights"})
        already_exists = repo_id in self.server.repos
        self.server.repos.setdefault(repo_id, MockRepository(private=request.get("visibility") == "private"))
        return self.send_reply(409 if already_exists else 200, {"url": f"{self.server.url}/{repo_id}"})

    def check_access(self, repo_id, repo, access_level, file_path, body):
        self.send_reply(403 if access_level == "write" and not repo.writable else 200)

    def send_repository_info(self, repo_id, repo, revision, file_path, body):
        siblings = []
        for name, content in repo.get_files(revision).items():
            sibling = {"rfilename": name}
            if name.endswith((".safetensors", ".onnx")):  # the Hub reports digests only for LFS files
                digest = hashlib.sha256(content).hexdigest()
                sibling["lfs"] = {"size": len(content), "sha256": digest, "pointerSize": 130}
            siblings.append(sibling)
        repository_info = {
            "id": repo_id.removeprefix("datasets/"),
            "sha": repo.resolve_commit(revision),
            "private": repo.private,
            "siblings": siblings,
        }
        self.send_reply(200, repository_info)

    def send_tree(self, repo_id, repo, revision, path_prefix, body):
        files = {name: content for name, content in repo.get_files(revision).items() if name.startswith(path_prefix)}
        if not files:
            return self.send_reply(404, X_Error_Code="EntryNotFound")
        return self.send_reply(200, build_tree_entries(files))

    def send_paths_info(self, repo_id, repo, revision, file_path, body):
        files = {name: content for name, content in repo.get_files(revision).items() if name in unquote(body)}
        self.send_reply(200, build_tree_entries(files))

    def send_file(self, repo_id, repo, revision, file_path, body):
        commit_hash = repo.resolve_commit(revision)
        content = repo.get_files(revision).get(file_path)
        if content is None:
            return self.send_reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit_hash)
        return self.send_reply(200, content, ETag=f'"{hashlib.sha1(content).hexdigest()}"', X_Repo_Commit=commit_hash)

    def send_upload_modes(self, repo_id, repo, revision, file_path, body):
        paths = [file["path"] for file in json.loads(body)["files"]]
        self.send_reply(
            200, {"files": [{"path": path, "uploadMode": "regular", "shouldIgnore": False} for path in paths]}
        )

    def apply_commit(self, repo_id, repo, revision, file_path, body):
        files = dict(repo.files)
        for operation in map(json.loads, body.splitlines()):
            payload = operation["value"]
            if operation["key"] == "header" and payload.get("parentCommit", repo.head) != repo.head:
                return self.send_reply(412)
            if operation["key"] == "file":
                files[payload["path"]] = base64.b64decode(payload["content"])
            if operation["key"] == "deletedFile":
                del files[payload["path"]]
        self.server.on_commit(files)
        repo.commit(files)
        if self.server.commit_response_fault:
            return self.send_fault(self.server.commit_response_fault)
        return self.send_reply(
            200, {"commitOid": repo.head, "commitUrl": f"{self.server.url}/{repo_id}/commit/{repo.head}"}
        )
