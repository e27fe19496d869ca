"""A real S3 server on loopback, SeaweedFS, and a proxy in front of it that makes requests fail."""

import contextlib
import http.client
import json
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote

from harness.job import WAIT_LIMIT_S, eventually, free_port

WEED = Path(__file__).parents[2] / ".cache/seaweedfs/bin/weed"
KEY, SECRET = "oarlock-tests", "wJalr/K7MDENG+bPxRfiCY"

MAKE_CERTIFICATE = """openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2
    -subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE
    -keyout key.pem -out certificate.pem"""


def exchange(port, method, path, body=None, headers=()):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=WAIT_LIMIT_S)
    with contextlib.closing(connection):
        connection.request(method, path, body, dict(headers))
        response = connection.getresponse()
        return response.status, response.getheaders(), response.read()


class Store:
    """It checks the signature of any request that has one. The tests' own have none."""

    def __init__(self, folder):
        assert WEED.exists(), "run `make .cache/seaweedfs`"
        subprocess.run(MAKE_CERTIFICATE.split(), cwd=folder, check=True, capture_output=True)
        self.certificate = folder / "certificate.pem"
        keys = [{"accessKey": KEY, "secretKey": SECRET}]
        users = [{"name": "server", "credentials": keys}, {"name": "anonymous"}]
        identities = [user | {"actions": ["Admin", "Read", "Write", "List"]} for user in users]
        (folder / "users.json").write_text(json.dumps({"identities": identities}))

        roles = ("master", "volume", "filer", "s3")
        names = ["s3.port.https", *(f"{it}.port{kind}" for it in roles for kind in ("", ".grpc"))]
        ports = set()
        while len(ports) < len(names):
            ports.add(free_port())
        options = dict(zip(names, ports, strict=True))
        self.ports = ports
        self.port, self.tls_port = options["s3.port"], options["s3.port.https"]
        options |= {
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 100,
            "volume.minFreeSpace": 0,
            "dir": ".",
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "users.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
            "s3.cert.file": "certificate.pem",
            "s3.key.file": "key.pem",
        }
        command = [WEED, "server", *(f"-{name}={value}" for name, value in options.items())]
        with (folder / "log").open("wb") as log:
            variables = {"HOME": str(folder), "TMPDIR": str(folder)}
            self.process = subprocess.Popen(
                command, cwd=folder, env=variables, stdout=log, stderr=log
            )

    def await_bucket(self, name):
        def is_made():
            with contextlib.suppress(OSError):
                exchange(self.port, "PUT", f"/{name}")
                return exchange(self.port, "GET", f"/{name}?list-type=2")[0] == 200

        eventually(is_made, WAIT_LIMIT_S)

    def request(self, method, path, body=None):
        status, _, answer = exchange(self.port, method, quote(path, safe="/?=&"), body)
        assert status < 300, answer
        return answer

    def keys(self, bucket, prefix):
        listing = self.request("GET", f"/{bucket}?list-type=2&prefix={prefix}").decode()
        return re.findall("<Key>(.*?)</Key>", listing)

    def unfinished_uploads(self, bucket):
        return re.findall("<Key>(.*?)</Key>", self.request("GET", f"/{bucket}?uploads").decode())

    def close(self):
        self.process.kill()
        self.process.wait()
        for port in self.ports:
            for left in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                left.unlink()


def refusal(status, code, message=""):
    return status, [], f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


class Proxy(ThreadingHTTPServer):
    """`answer(method, path, forward)` returns a status, headers and a body, or None to hang up."""

    def __init__(self, store):
        super().__init__(("127.0.0.1", 0), Handler)
        self.store, self.answer = store, lambda method, path, forward: forward()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def relay(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = (self.server.store.port, self.command, self.path, sent, self.headers.items())
        if answer := self.server.answer(self.command, self.path, lambda: exchange(*request)):
            status, headers, body = answer
            self.send_response(status)
            for name, value in headers:
                if name.lower() in ("etag", "content-range", "x-amz-bucket-region"):
                    self.send_header(name, value)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass
