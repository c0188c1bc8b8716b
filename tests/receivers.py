"""A web server and a mail server on loopback, which keep what they are sent."""

import json
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler
from socketserver import StreamRequestHandler
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    login: str
    body: str


class Web(BaseHTTPRequestHandler):
    def do_POST(self):
        url, length = urlsplit(self.path), int(self.headers["Content-Length"] or 0)
        login, body = self.headers["Authorization"], self.rfile.read(length).decode()
        self.server.got.append(Request(self.command, url.path, parse_qs(url.query), login, body))
        answer = self.server.statuses.pop(0) if self.server.statuses else 200  # or a 200's body
        self.send_response(200 if isinstance(answer, str) else answer)
        self.end_headers()
        self.wfile.write(answer.encode() if isinstance(answer, str) else b"")

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Smtp(StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 hello\r\n")
        for line in self.rfile:
            if line.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                data = b"".join(iter(self.rfile.readline, b".\r\n"))
                self.server.got.append(message_from_bytes(data, policy=policy.default))
            self.wfile.write(b"250 ok\r\n")


def titles(server):
    return [json.loads(request.body)["title"].split(": ", 1)[1] for request in server.got]
