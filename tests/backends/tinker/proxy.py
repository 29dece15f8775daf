"""A proxy on 127.0.0.1 that records a client's requests, and spoils the ones that a test picks."""

import http.client
import json
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass
class Call:
    route: str
    headers: dict
    body: bytes
    upstream: str

    @property
    def json(self):
        return json.loads(self.body)

    def forward(self):
        """The server's status, and its JSON or its protobuf bytes."""
        connection = http.client.HTTPConnection(urlsplit(self.upstream).netloc)
        try:
            connection.request("POST" if self.body else "GET", f"/api/v1/{self.route}", self.body, self.headers)
            reply = connection.getresponse()
            return reply.status, json.load(reply) if "json" in reply.getheader("content-type") else reply.read()
        finally:
            connection.close()


def refuse(status, code, detail=""):
    return lambda call: (status, {"error": code, "detail": detail})


def fail(message, category="server"):
    """For a poll: the work has failed."""
    return lambda call: (200, {"error": message, "category": category})


def drop(call):
    """The server acts on the request, and its reply never arrives."""
    call.forward()


class Proxy(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}"
        self.calls, self.faults, self.always = [], {}, {}
        self._counts, self._routes, self._lock = Counter(), {}, threading.Lock()

    def spoil(self, name, number, fault):
        """`name` is a route, or `ROUTE result` for its polls. `number` counts such calls from now, from 1."""
        self.faults[name, self._counts[name] + number] = fault

    def sent(self, route):
        return [call for call in self.calls if call.route.endswith(route)]

    def endings(self):
        """The status with which each session was closed, in order."""
        return list({call.route: call.json["reason"]["type"] for call in self.sent("/finish")}.values())

    def answer(self, call):
        with self._lock:
            polled = call.route == "retrieve_future" and self._routes[call.json["request_id"]]
            name = f"{polled} result" if polled else call.route
            self._counts[name] += 1
            self.calls.append(call)
            act = self.faults.pop((name, self._counts[name]), None) or self.always.get(name, Call.forward)
        reply = act(call)
        if reply and not polled and isinstance(reply[1], dict) and "request_id" in reply[1]:
            self._routes[reply[1]["request_id"]] = call.route
        return reply

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        self.close_connection = True
        with suppress(OSError, http.client.HTTPException):  # a dead server hangs up, and so does its proxy
            if reply := self.server.answer(
                Call(self.path.removeprefix("/api/v1/"), headers, body, self.server.upstream)
            ):
                self._send(*reply)
                self.close_connection = False

    do_GET = do_POST

    def _send(self, status, content):
        binary = isinstance(content, bytes)
        body = content if binary else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("content-type", "application/x-protobuf" if binary else "application/json")
        self.send_header("content-length", str(len(body)))
        self.send_header("retry-after-ms", "10")  # else the SDK's own ten retries take a minute
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
