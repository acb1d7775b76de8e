"""What ordinary clients talk to: a package index, a git server, an apt repository and a WebSocket.

Hypercorn serves them at mock.test, over HTTP/1.1 and HTTP/2, with and without TLS.
"""

import asyncio
import contextlib
import hashlib
import os
import subprocess
import threading
import typing
import zipfile

from hypercorn.asyncio import serve
from hypercorn.config import Config

from .outside import MOCK
from .system import sh


class Request(typing.NamedTuple):
    scheme: str
    method: str
    path: str
    headers: list

    def values(self, name):
        return [value for known, value in self.headers if known == name]


def publish(root):
    index = root / "simple/greeting"
    index.mkdir(parents=True)
    with zipfile.ZipFile(index / "greeting-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "print('hello from the wheel')\n")
        wheel.writestr(
            "greeting-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n"
        )
        wheel.writestr(
            "greeting-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr("greeting-1.0.dist-info/RECORD", "")
    (index / "index.html").write_text(
        '<!DOCTYPE html><a href="greeting-1.0-py3-none-any.whl">greeting-1.0-py3-none-any.whl</a>'
    )

    packages = b"Package: greeting\nVersion: 1.0\nArchitecture: all\nFilename: g.deb\nSize: 1\nDescription: hello from apt\n"
    (root / "debian").mkdir()
    (root / "debian/Packages").write_bytes(packages)
    listed = f"{hashlib.sha256(packages).hexdigest()} {len(packages)} Packages"
    (root / "debian/Release").write_text(f"Date: Wed, 01 Jan 2025 00:00:00 UTC\nSHA256:\n {listed}\n")

    sh(f"""
        git init -q {root}/repo.git; cd {root}/repo.git
        echo hello from git >greeting; head -c 8M /dev/urandom >ballast
        git add .; git -c user.name=test -c user.email=test@example.com commit -qm 'Add a greeting'
        git config http.receivepack true
    """)


def git_backend(root, scope, body):
    headers = {name.decode(): value.decode() for name, value in scope["headers"]}
    variables = {
        "GIT_PROJECT_ROOT": str(root),
        "GIT_HTTP_EXPORT_ALL": "1",
        "GIT_PROTOCOL": headers.get("git-protocol", ""),
        "REQUEST_METHOD": scope["method"],
        "PATH_INFO": scope["path"],
        "QUERY_STRING": scope["query_string"].decode(),
        "CONTENT_TYPE": headers.get("content-type", ""),
    }
    done = subprocess.run(
        ["git", "http-backend"], input=body, capture_output=True, env=os.environ | variables
    )
    head, _, content = done.stdout.partition(b"\r\n\r\n")
    return [line.split(b": ", 1) for line in head.lower().split(b"\r\n")], content


def application(root, requests):
    async def websocket(receive, send):
        await receive()
        await send({"type": "websocket.accept"})
        while (message := await receive())["type"] == "websocket.receive":
            await send({"type": "websocket.send", "text": f"echo {message['text']}"})

    async def events(send):
        """The second comes only once the client, having had the first, has asked for /go-on."""
        since = len(requests)
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"first\n", "more_body": True})
        for _ in range(400):
            if any(request.path == "/go-on" for request in requests[since:]):
                return await send({"type": "http.response.body", "body": b"second\n"})
            await asyncio.sleep(0.05)
        return None

    async def app(scope, receive, send):
        if scope["type"] == "lifespan":
            return None
        headers = [(name.decode(), value.decode()) for name, value in scope["headers"]]
        requests.append(
            Request(scope["scheme"], scope.get("method", "GET"), scope["raw_path"].decode(), headers)
        )
        if scope["type"] == "websocket":
            return await websocket(receive, send)
        if scope["path"] == "/events":
            return await events(send)
        body, message = b"", {"more_body": True}
        while message.get("more_body"):
            message = await receive()
            body += message.get("body", b"")
        file = root / (scope["path"].lstrip("/") + ("index.html" if scope["path"].endswith("/") else ""))
        status, headers = 200, [(b"content-type", b"text/html")]
        if scope["path"].startswith("/repo.git/"):
            headers, content = git_backend(root, scope, body)
        elif scope["path"] == "/redirect":
            status, headers, content = 302, [(b"location", scope["query_string"])], b""
        elif scope["path"] == "/hello":
            content = f"hello over HTTP/{scope['http_version']}, with {len(body)} bytes\n".encode()
        else:
            status, content = (200, file.read_bytes()) if file.is_file() else (404, b"")
        await send({"type": "http.response.start", "status": status, "headers": headers})
        return await send({"type": "http.response.body", "body": content})

    return app


@contextlib.contextmanager
def serving(outside, root):
    """Yields the list of the requests that have come."""
    publish(root)
    config, stopping, requests = Config(), threading.Event(), []
    config.bind, config.insecure_bind, config.loglevel = [f"{MOCK}:443"], [f"{MOCK}:80"], "critical"
    config.certfile, config.keyfile = map(str, outside.certificate)
    sockets = outside.inside(config.create_sockets)
    for listener in [*sockets.secure_sockets, *sockets.insecure_sockets]:
        listener.listen()
    config.create_sockets = lambda: sockets
    served = serve(
        application(root, requests), config, shutdown_trigger=lambda: asyncio.to_thread(stopping.wait)
    )
    thread = threading.Thread(target=asyncio.run, args=[served], daemon=True)
    thread.start()
    try:
        yield requests
    finally:
        stopping.set()
        thread.join(30)
