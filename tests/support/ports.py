"""Ports that answer as a test tells them to."""

import contextlib
import socketserver
import ssl
import subprocess
import threading
import time

from tests.support.waiting import need_program

HEAD = b"HTTP/1.0 200 OK\r\n\r\n"


@contextlib.contextmanager
def serving(answer, address=("127.0.0.1", 0), certificate=None, requests=None):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError):
                request = self.request.recv(4096)
                if requests is not None:
                    requests.append(request)
                answer(self.request)

    kind = socketserver.ThreadingUnixStreamServer if isinstance(address, str) else socketserver.ThreadingTCPServer
    with kind(address, Handler) as server:
        server.daemon_threads, server.block_on_close = True, False
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_address
        server.shutdown()


def self_signed(folder):
    need_program("openssl")
    pem = folder / "server.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=vllm"]
    subprocess.run([*request, "-keyout", pem, "-out", pem], check=True, capture_output=True)
    return pem


def endless(connection):
    connection.sendall(HEAD)
    while True:
        connection.sendall(b"x" * 65536)


def trickle(connection):
    connection.sendall(HEAD)
    while True:
        connection.sendall(b"x")
        time.sleep(0.01)


def garbage(connection):
    connection.sendall(b"\x00\xffnot http")


def silence(connection):
    connection.recv(1)
