"""SeaweedFS and MinIO on loopback, and a proxy before either that counts and spoils requests."""

import contextlib
import http.client
import json
import os
import socket
import ssl
import subprocess
import threading
import time
from dataclasses import dataclass
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import s3fs
from botocore.exceptions import BotoCoreError

KEY, SECRET = "dummy-key-id", "dummy-secret-key"
READER = "dummy-reader-id"

# Otherwise a client that finds no keys asks a cloud's metadata address for some.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def options_for(port, **more):
    return {"endpoint_url": f"http://127.0.0.1:{port}", "key": KEY, "secret": SECRET, **more}


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def _identity(key, *actions):
    credentials = [{"accessKey": key, "secretKey": SECRET}]
    return {"name": key, "credentials": credentials, "actions": actions}


def _takes_writes(server, port):
    """False if it ends first, or is not ready in two minutes."""
    deadline = time.monotonic() + 120
    client = s3fs.S3FileSystem(**options_for(port))
    while server.poll() is None and time.monotonic() < deadline:
        try:
            socket.create_connection(("127.0.0.1", port)).close()
            client.makedirs("bucket", exist_ok=True)
            for _ in range(2):  # The second waits for the server to warm up, which takes 15 s.
                client.pipe_file("bucket/ready", bytes(4096))
            client.rm_file("bucket/ready")
            return True
        except (OSError, BotoCoreError):
            time.sleep(0.1)
    return False


@contextlib.contextmanager
def _serving(folder, launch):
    """Yields the port of an S3 server that has an empty bucket named "bucket".

    A start can fail by chance. Another process may take a port between its choice and its use, and
    SeaweedFS's services race for their settings, which is fatal in Go.
    """
    for attempt in range(3):
        home = folder / f"start-{attempt}"
        home.mkdir()
        log = home / "server.log"
        with (
            launch(home) as (port, command, environment),
            log.open("w") as out,
            subprocess.Popen(command, cwd=home, env=environment, stdout=out, stderr=out) as server,
        ):
            try:
                if _takes_writes(server, port):
                    yield port
                    return
            finally:
                server.kill()
    raise RuntimeError(f"{command[0]} failed to start three times:\n{log.read_text()}")


@contextlib.contextmanager
def _launch_seaweedfs(folder):
    identities = [_identity(KEY, "Admin"), _identity(READER, "Read", "List")]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{s}.port{k}" for s in ("s3", "master", "volume", "filer") for k in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    flags = {
        **ports,
        "dir": ".",
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "volume.max": 100,
        "filer.localSocket": "filer.sock",
        "s3.localSocket": "s3.sock",
        "s3.config": "s3.json",
        "s3.port.iceberg": 0,
    }
    command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
    try:
        yield ports["s3.port"], command, os.environ
    finally:
        for service, port in ports.items():  # No flag moves these.
            Path(f"/tmp/seaweedfs-{service.split('.')[0]}-grpc-{port}.sock").unlink(True)


@contextlib.contextmanager
def _launch_minio(folder):
    (port,) = _free_ports(1)
    settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
    # With the last, it takes a folder on the root disk and sets no memory aside.
    settings |= {"CALLHOME_ENABLE": "off", "CI_CD": "on"}
    command = ["minio", "server", "--certs-dir=certs", f"--address=127.0.0.1:{port}", "data"]
    yield port, command, os.environ | {f"MINIO_{name}": value for name, value in settings.items()}


seaweedfs = partial(_serving, launch=_launch_seaweedfs)
minio = partial(_serving, launch=_launch_minio)


@dataclass
class Request:
    operation: str
    key: str
    headers: dict
    prefix: str = ""
    size: int = 0
    """Of its body and its answer's."""


def _operation(method, query):
    if "uploadId" in query:
        return {"PUT": "part", "POST": "complete", "DELETE": "abort"}[method]
    if "uploads" in query:
        return {"POST": "begin", "GET": "list uploads"}[method]
    return "list" if "list-type" in query else method.lower()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_expect_100(self):
        if next(self.server.silences, False):
            self.close_connection = True
            self.rfile.read()  # Until the client hangs up.
            return False
        return super().handle_expect_100()

    def relay(self):
        url = urlsplit(self.path)
        is_chunked = "Transfer-Encoding" in self.headers
        size = int(self.headers.get("Content-Length", 0))
        query = parse_qs(url.query, keep_blank_values=True)
        prefix = query.get("prefix", [])
        key = "/".join([unquote(url.path), *prefix])
        request = Request(_operation(self.command, query), key, dict(self.headers), *prefix)
        fault = self.server.fault_for(request)
        if fault == "hang up":
            self.close_connection = True
            return self.rfile.read(1 << 16)
        body = b"".join(iter(self.chunk, b"")) if is_chunked else self.rfile.read(size)
        request.size = len(body)
        if len(body) < size:
            fault = "drop"
        if callable(fault):
            fault = fault(request)
        if isinstance(fault, tuple):
            text = "<Error><Code>{1}</Code><Message>{2}</Message></Error>".format(*fault).encode()
            return self.answer(fault[0], [("Content-Length", len(text))], text)
        if isinstance(fault, bytes):
            return self.answer(200, [("Content-Length", len(fault)), ("ETag", '"page"')], fault)
        self.close_connection = fault is not None
        if fault == "drop":
            return
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.target)) as to:
            headers = {k: v for k, v in request.headers.items() if k != "Expect"}
            sent = [body] if is_chunked else body
            to.request(self.command, self.path, sent, headers, encode_chunked=is_chunked)
            response = to.getresponse()
            data = response.read()
        request.size += len(data)
        headers = [(k, v) for k, v in response.getheaders() if k != "Transfer-Encoding"]
        if response.getheader("Content-Length") is None:
            headers.append(("Content-Length", len(data)))
        if fault != "lose answer":
            self.answer(response.status, headers, data[: len(data) // 2] if fault else data)

    def chunk(self):
        return self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]

    def answer(self, status, headers, data):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target = target
        self.requests = []
        self.quirk = None
        """Gets each request before any rule does, and may return an error."""
        self.silences = iter(())
        """For each true one, a request that asks whether to send its body gets no answer."""
        self._rules = []
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def use_tls(self, folder):
        """Returns the options that lead here from now on."""
        key, certificate = folder / "key.pem", folder / "certificate.pem"
        command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=proxy"]
        command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
        subprocess.run(command, check=True, capture_output=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        endpoint = f"https://127.0.0.1:{self.server_port}"
        return {"endpoint_url": endpoint, "client_kwargs": {"verify": str(certificate)}}

    def spoil(self, operation, fault, *, key="", after=0, times=1):
        """Spoils `times` requests whose key contains `key`, once `after` of them have passed.

        A fault is "hang up" (in mid-body), "drop", "lose answer", "cut answer", an error as
        (status, code, message), bytes to answer with in the store's place, or a function that gets
        the request, may wait, and returns another fault or None.
        """
        faults = iter([None] * after + [fault] * times)
        self._rules.append((operation, key, faults))

    def heal(self):
        self._rules.clear()

    def fault_for(self, request):
        with self._lock:
            self.requests.append(request)
            if self.quirk and (fault := self.quirk(request)):
                return fault
            for operation, key, faults in self._rules:
                applies = operation in (request.operation, "any") and key in request.key
                if applies and (fault := next(faults, None)) is not None:
                    return fault

    def seen(self, operation):
        return [request for request in self.requests if request.operation == operation]

    def handle_error(self, request, address):
        """Clients that are cancelled or killed hang up in mid-request."""

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
