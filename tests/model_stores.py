"""A Hugging Face hub on 127.0.0.1, and an Ollama folder, both made up."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, file_download, hf_api

from edgespec.errors import EdgespecError


class Hub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.cache, self.revisions, self.requests, self.is_down = cache, {}, [], False

    def publish(self, repo, files, revision="main"):
        """`files` is a folder, contents by name, or names. Returns the commit."""
        if hasattr(files, "rglob"):
            paths = (path for path in files.rglob("*") if path.is_file())
            files = {path.relative_to(files).as_posix(): path.read_bytes() for path in paths}
        elif not isinstance(files, dict):
            files = {name: name.encode() * 100 for name in files}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.revisions[repo, revision] = self.revisions[repo, commit] = commit, files
        return commit

    def asked(self):
        """The listings and the files that were sent since the last call."""
        paths, self.requests = self.requests, []
        files = [path.rpartition("/")[2] for path in paths if "/resolve/" in path]
        return sum(path.startswith("/api/models/") for path in paths), sorted(files)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        status, headers, body = self._answer([*map(unquote, urlsplit(self.path).path.split("/"))])
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        return body

    def _answer(self, steps):
        is_listing = steps[1:3] == ["api", "models"]
        steps = steps[3:] if is_listing else steps[1:]
        repo, revision = "/".join(steps[:2]), "".join(steps[3:4]) or "main"
        if self.server.is_down:
            return 503, {}, b""
        if (repo, revision) not in self.server.revisions:
            known = (repo, "main") in self.server.revisions
            return 404, {"X-Error-Code": "RevisionNotFound" if known else "RepoNotFound"}, b""
        commit, files = self.server.revisions[repo, revision]
        if is_listing:
            siblings = [{"rfilename": name} for name in files]
            return 200, {}, json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode()
        if (body := files.get("/".join(steps[4:]))) is None:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}, body

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def private_stores(folder, monkeypatch):
    """Yields the hub. This process and its children use only it, and caches in the folder."""
    with Hub(folder / "hub") as hub:
        url = f"http://127.0.0.1:{hub.server_port}"
        for name, value in {
            "HF_ENDPOINT": url,
            "HF_HUB_CACHE": hub.cache,
            "HF_HOME": folder / "hf",
            "HF_HUB_OFFLINE": 0,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1,
            "no_proxy": "127.0.0.1",
            "EDGESPEC_CACHE": folder / "cache",
            "OLLAMA_MODELS": folder / "ollama",
        }.items():
            monkeypatch.setenv(name, str(value))
        for name, value in {  # the library read the variables when it was imported
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(hub.cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        # Older releases keep their own copy of this one.
        template = "HUGGINGFACE_CO_URL_TEMPLATE"
        monkeypatch.setattr(file_download, template, getattr(constants, template), raising=False)
        assert file_download.hf_hub_url("a/b", "file").startswith(url)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def add_to_ollama(folder, place, *layers):
    """`place` is host/namespace/model/tag, and a layer a kind and bytes. Returns the first blob."""
    listed, blobs = [], []
    for kind, content in layers:
        digest = hashlib.sha256(content).hexdigest()
        blobs.append(folder / "ollama/blobs" / f"sha256-{digest}")
        blobs[-1].parent.mkdir(parents=True, exist_ok=True)
        blobs[-1].write_bytes(content)
        listed.append(
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        )
    (manifest := folder / "ollama/manifests" / place).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return blobs[0]


def opened(folder):
    """Stands in for opening an export, where what it holds does not matter."""
    if not folder.is_dir():
        raise EdgespecError(f"{folder} is absent")
    return folder
