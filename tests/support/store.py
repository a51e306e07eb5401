"""A real MinIO on loopback, from conda-forge, and a relay before it that can be slow or faulty."""

import http.client
import http.server
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

KEY, SECRET = "dummy-access-key", "dummy-secret-never-logged"
_INSTALLED = Path(sys.prefix) / "minio"


class NoMinio(Exception):
    pass


def find_minio():
    """It is installed beside the tests' Python the first time."""
    program = _INSTALLED / "bin/minio"
    with FileLock(f"{_INSTALLED}.lock"):
        if not program.exists():
            if not (installer := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)):
                raise NoMinio("MinIO comes from conda-forge, and there is no micromamba, mamba or conda to install it")
            command = [installer, "create", "-qy", "-p", _INSTALLED, "--override-channels", "-c", "conda-forge"]
            done = subprocess.run([*command, "minio-server"], capture_output=True, text=True, timeout=240)
            if done.returncode:
                raise NoMinio(f"MinIO could not be installed from conda-forge: {done.stderr[-300:]}")
    return program


def environment_for(endpoint):
    """With keys and an endpoint, no client asks a metadata address for either."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class Minio:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.address = listener.getsockname()
        self.endpoint, self.folder = "http://{}:{}".format(*self.address), folder
        self.env = environment_for(self.endpoint)
        self._program, self.process = find_minio(), None

    def __enter__(self):
        settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_BROWSER": "off"}
        settings |= {"MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off"}
        where = ["--address", "{}:{}".format(*self.address), "--certs-dir", self.folder / "certs"]
        self.folder.mkdir(exist_ok=True)
        command = [self._program, "server", self.folder / "data", *where]
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(command, env=os.environ | settings, stdout=log, stderr=log)
        deadline = time.monotonic() + 60
        while "API: " not in (said := (self.folder / "log").read_text()):
            assert self.process.poll() is None, said
            assert time.monotonic() < deadline, said
            time.sleep(0.05)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def client(self):
        """botocore's, which shares no code with obstore."""
        import botocore.session

        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "endpoint_url": self.endpoint}
        return botocore.session.get_session().create_client("s3", "us-east-1", **keys)


class Bucket:
    def __init__(self, server):
        self.server, self.client, self.name = server, server.client(), f"b{uuid.uuid4().hex[:12]}"
        self.url, self.env = f"s3://{self.name}", server.env
        self.client.create_bucket(Bucket=self.name)

    def names(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [each["Key"] for page in pages for each in page.get("Contents", ())]

    def unfinished_uploads(self):
        return [each["Key"] for each in self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", ())]

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def put(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def upload(self, path, key):
        """A file or a folder. Returns its URL."""
        for file in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
            self.put(str(key / file.relative_to(path)), file.read_bytes())
        return f"{self.url}/{key}"

    def download(self, key, folder):
        for name in self.names(f"{key}/"):
            (path := folder / Path(name).relative_to(key)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.get(name))
        return folder


class _Relaying(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def relay(self):
        relay, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        relay.requests.append((self.command, self.path))
        time.sleep(relay.delay_s)
        verdict = relay.fault(self.command, self.path)
        if isinstance(verdict, int):
            status, headers, content = verdict, [], b"<Error><Code>SlowDown</Code></Error>"
        else:
            upstream = http.client.HTTPConnection(*relay.upstream)
            upstream.request(self.command, self.path, body, dict(self.headers))
            answer = upstream.getresponse()
            status, headers, content = answer.status, answer.getheaders(), answer.read()
            upstream.close()
        if verdict == "lose the answer":
            status, headers, content = 500, [], b""
        relay.bytes_sent += len(content) * (self.command != "HEAD")
        self.send_response_only(status)
        headers = {name.lower(): value for name, value in headers if name.lower() != "transfer-encoding"}
        for name, value in ({"content-length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def handle(self):
        # Clients are killed in the midst of requests.
        with suppress(OSError, http.client.HTTPException):
            super().handle()


class _Relay(http.server.ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def relay_to(server, delay_s=0.0, fault=lambda method, path: None):
    """`fault` may block, or give a status to answer with, or "lose the answer". Both can be changed on the way."""
    with _Relay(("127.0.0.1", 0), _Relaying) as relay:
        relay.upstream, relay.delay_s, relay.fault = server.address, delay_s, fault
        relay.requests, relay.bytes_sent = [], 0
        relay.env = environment_for(f"http://127.0.0.1:{relay.server_port}")
        threading.Thread(target=relay.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()
