"""A Hugging Face hub on loopback, with what `snapshot_download` asks of one."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest


@contextmanager
def mock_hub(cache, repositories):
    """Each repository is by its `owner/name` and revision, and maps paths to bytes. Yields the paths downloaded."""
    commits = {hashlib.sha1(repr(key).encode()).hexdigest(): (*key, files) for key, files in repositories.items()}
    downloaded = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            pattern = r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
            name, action, revision, path = re.fullmatch(pattern, urlsplit(self.path).path).groups()
            revision, path = unquote(revision or "main"), unquote(path or "")
            commit = next((c for c, (n, r, _) in commits.items() if n == name and revision in (r, c)), None)
            if commit is None:
                return self.send_error(404)
            files = commits[commit][2]
            if action == "resolve":
                body = files[path]
                downloaded.extend([path] * (self.command == "GET"))
            elif action == "tree":
                listed = [{"type": "file", "path": p, "size": len(c), "oid": _etag(c)} for p, c in files.items()]
                body = json.dumps(listed).encode()
            else:
                body = json.dumps({"id": name, "sha": commit, "siblings": [{"rfilename": p} for p in files]}).encode()
            self.send_response(200)
            for key, value in {"X-Repo-Commit": commit, "ETag": _etag(body), "Content-Length": len(body)}.items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        here = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": cache, "token": False}
        download = huggingface_hub.snapshot_download
        patch.setattr(huggingface_hub, "snapshot_download", lambda *args, **keys: download(*args, **keys, **here))
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        patch.setenv("no_proxy", "127.0.0.1")
        try:
            yield downloaded
        finally:
            server.shutdown()


def _etag(content):
    return hashlib.sha1(content).hexdigest()
