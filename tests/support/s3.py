"""A real S3 server on loopback, and a proxy that throttles it."""

import contextlib
import http.client
import http.server
import os
import shutil
import subprocess
import threading
import urllib.request
import uuid

import botocore.session

from tests.support.waiting import free_port, wait_until

KEY, SECRET = "a-test-key", "the-secret-of-a-test-key"


class S3Server:
    def __init__(self, folder):
        self.folder, self.port, self.process = folder, free_port(), None
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = botocore.session.Session().create_client(
            "s3", "us-east-1", endpoint_url=self.url, aws_access_key_id=KEY, aws_secret_access_key=SECRET
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        program = shutil.which("minio")
        assert program, "minio is not on PATH; run the tests through bin/test"
        env = {
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
        }
        command = [program, "server", "--quiet", f"--address=127.0.0.1:{self.port}", self.folder / "data"]
        with open(self.folder / "minio.log", "ab") as log:
            self.process = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", *command],
                env=env | {"HOME": str(self.folder), "PATH": os.environ["PATH"]},
                stdout=log,
                stderr=log,
            )
        wait_until(self._is_ready, (self.folder / "minio.log").read_text)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def variables(self, endpoint=None):
        """Return what a client needs, and what keeps it from any file or metadata address of this machine."""
        return {
            "AWS_ENDPOINT_URL": endpoint or self.url,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def new_bucket(self):
        self.client.create_bucket(Bucket=(name := f"b{uuid.uuid4().hex[:12]}"))
        return name

    def keys(self, bucket):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket)
        return [each["Key"] for page in pages for each in page.get("Contents", ())]

    def _is_ready(self):
        with (
            contextlib.suppress(OSError),
            urllib.request.urlopen(f"{self.url}/minio/health/cluster", timeout=5),
        ):
            return True


class Proxy(http.server.ThreadingHTTPServer):
    """Passes requests on to the server. `refuse` may return a status and a code of S3 to answer with instead."""

    daemon_threads = True

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target_port, self.url = server.port, f"http://127.0.0.1:{self.server_address[1]}"
        self.refuse = lambda method, path: None
        self.bytes_read = 0
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # Clients are killed in the middle of requests.


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def _pass_on(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if refusal := self.server.refuse(self.command, self.path):
            # S3 quotes the request's key in some of its errors.
            status, data = refusal[0], f"<Error><Code>{refusal[1]}</Code><Key>{KEY}</Key></Error>".encode()
            headers = [("Content-Length", len(data))]
        else:
            with contextlib.closing(
                http.client.HTTPConnection("127.0.0.1", self.server.target_port)
            ) as server:
                server.request(self.command, self.path, body, dict(self.headers))
                reply = server.getresponse()
                status, headers, data = reply.status, reply.getheaders(), reply.read()
            headers = [(name, value) for name, value in headers if name != "Transfer-Encoding"]
            if "Content-Length" not in dict(headers):
                headers.append(("Content-Length", len(data)))
            self.server.bytes_read += len(data)
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data * (self.command != "HEAD"))

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = _pass_on
