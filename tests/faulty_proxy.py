"""An HTTP proxy in front of a local S3 server, which fails the requests that a test picks."""

import socket
import threading
from contextlib import closing, suppress
from dataclasses import dataclass
from enum import Enum
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from local_servers import HOST


class Fault(Enum):
    # The proxy answers with this status and code, and the server sees nothing.
    SLOW_DOWN = (503, "SlowDown")
    CONFLICT = (409, "ConditionalRequestConflict")
    EXPIRED_TOKEN = (400, "ExpiredToken")
    DENIED = (403, "AccessDenied")
    NOT_IMPLEMENTED = (501, "NotImplemented")
    OTHER_REGION = (301, "PermanentRedirect")
    ERROR_INSIDE_200 = (200, "InternalError")

    HANG = "no reply, ever"
    LATE = "the reply comes after a second"
    CUT = "the connection ends before the server sees the request"
    LOST_REPLY = "the connection ends after the server has acted"
    SHORT_BODY = "the connection ends halfway through the reply"
    FLIPPED_BYTE = "the reply's last byte is wrong"
    KEY_NOT_DELETED = "a bulk delete fails for its first key, in a way that may pass"
    KEY_DENIED = "a bulk delete is refused for its first key"
    IGNORE_CONDITION = "If-None-Match is dropped, which only a server that checks no signature accepts"


@dataclass
class Injection:
    fault: Fault
    remaining: float
    method: str | None
    matching: str


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    fault: Fault | None


class FaultyProxy(ThreadingHTTPServer):
    """Set `outage` to cut every connection. `requests` lists what has arrived."""

    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__((HOST, 0), Relay)
        self.upstream = upstream
        self.endpoint = f"http://{HOST}:{self.server_port}"
        self.outage = False
        self.requests = []
        self.closing = threading.Event()
        self._injections = []
        self._lock = threading.Lock()

    def new_bucket(self):
        return self.upstream.new_bucket()

    def client(self):
        """A boto3 client that meets no faults."""
        return self.upstream.client()

    def inject(self, fault, times=1, method=None, matching=""):
        """Fail the next `times` (or `math.inf`) requests of `method` whose target contains `matching`."""
        self._injections.append(Injection(fault, times, method, matching))

    def heal(self):
        self.outage = False
        self._injections = []

    @property
    def faults_met(self):
        return [request.fault for request in self.requests if request.fault]

    def fault_for(self, method, target):
        if self.outage:
            return Fault.CUT
        with self._lock:
            for injection in self._injections:
                if (
                    injection.remaining
                    and injection.method in (None, method)
                    and injection.matching in target
                ):
                    injection.remaining -= 1
                    return injection.fault
        return None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def relay(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            return self.cut()
        fault = self.server.fault_for(self.command, self.path)
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.requests.append(Request(self.command, self.path, headers, fault))
        match fault:
            case Fault(value=(status, code)):
                error = f"<Error><Code>{code}</Code><Message>Injected</Message></Error>"
                moved = {"x-amz-bucket-region": "eu-west-1"} if fault is Fault.OTHER_REGION else {}
                self.reply(status, moved, error.encode())
            case Fault.HANG:
                self.server.closing.wait()
                self.cut()
            case Fault.CUT:
                self.cut()
            case Fault.KEY_NOT_DELETED:
                self.delete_all_but_first(body, "InternalError")
            case Fault.KEY_DENIED:
                self.delete_all_but_first(body, "AccessDenied")
            case _:
                self.forward(headers, body, fault)
        return None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def forward(self, headers, body, fault):
        if fault is Fault.IGNORE_CONDITION:
            headers.pop("if-none-match", None)
        with closing(HTTPConnection(HOST, self.server.upstream.port)) as connection:
            connection.request(self.command, self.path, body or None, headers)
            response = connection.getresponse()
            data = response.read()
        if fault is Fault.LOST_REPLY:
            self.cut()
            return
        if fault is Fault.LATE:
            self.server.closing.wait(1)
        if fault is Fault.FLIPPED_BYTE:
            data = data[:-1] + bytes([data[-1] ^ 1])
        kept = {name.lower(): value for name, value in response.getheaders()}
        kept.pop("transfer-encoding", None)
        kept.pop("connection", None)
        if fault is Fault.SHORT_BODY:
            self.reply(response.status, kept | {"content-length": len(data)}, data[: len(data) // 2])
            self.cut()
        else:
            self.reply(response.status, kept, data)

    def delete_all_but_first(self, body, code):
        bucket = self.path.split("?")[0].strip("/")
        first, *others = [key.text for key in ElementTree.fromstring(body).iterfind(".//{*}Key")]
        if others:
            objects = [{"Key": key} for key in others]
            self.server.client().delete_objects(Bucket=bucket, Delete={"Objects": objects})
        error = f"<Error><Key>{escape(first)}</Key><Code>{code}</Code><Message>Injected</Message></Error>"
        self.reply(200, {}, f"<DeleteResult>{error}</DeleteResult>".encode())

    def reply(self, status, headers, data):
        self.send_response_only(status)
        for name, value in ({"content-length": len(data)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def cut(self):
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
