"""Debian's docker-registry and tinyproxy, a token service for the registry, and a front that misbehaves."""

import base64
import contextlib
import http.server
import json
import shutil
import socket
import ssl
import subprocess
import threading
import time
import urllib.error
import urllib.parse
import urllib.request

from vm import ASSETS

from .outside import Server
from .system import sh, wait_for


def copy(layout, destination, *options):
    sh(
        f"skopeo --insecure-policy copy --dest-tls-verify=false {' '.join(options)} oci:{layout} {destination}"
    )
    return destination


@contextlib.contextmanager
def serving(command, address, log):
    host, port = address.split(":")
    with log.open("ab") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            with socket.socket() as knock:
                wait_for(lambda: knock.connect_ex((host, int(port))) == 0, describe=log.read_text)
            yield server
        finally:
            server.kill()


def registry(home, address, tls=None, auth=None):
    """All with the same `home` serve the same images. Each logs its requests to `home`/ADDRESS.log."""
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(home / "store")}},
        "http": {"addr": address} | ({"tls": tls} if tls else {}),
    } | ({"auth": auth} if auth else {})
    (home / f"{address}.yml").write_text(json.dumps(config, default=str))
    command = [ASSETS / "registry/docker-registry", "serve", home / f"{address}.yml"]
    return serving(command, address, home / f"{address}.log")


def proxy(home, user, password):
    """On 127.0.0.1:8888. It logs each request to `home`/proxy.log."""
    (home / "proxy.conf").write_text(
        f"Listen 127.0.0.1\nPort 8888\nLogLevel Connect\nBasicAuth {user} {password}\n"
    )
    command = [ASSETS / "proxy/tinyproxy", "-d", "-c", home / "proxy.conf"]
    return serving(command, "127.0.0.1:8888", home / "proxy.log")


@contextlib.contextmanager
def web_server(address, handle, tls=None):
    """Calls `handle` with each GET, HEAD or POST."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            handle(self)

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    host, port = address.split(":")
    with Server(host, int(port), Handler) as server:
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def reply(request, status, body=b"", length=None, **headers):
    request.send_response(status)
    for name, value in {"Content-Length": len(body) if length is None else length, **headers}.items():
        request.send_header(name.replace("_", "-"), str(value))
    request.end_headers()
    request.wfile.write(b"" if request.command == "HEAD" else body)


def relay(request, upstream, cut=None, ranges=True):
    """Passes a request on to a registry. With `cut`, the connection breaks after that many bytes."""
    names = ["Accept", "Range"] if ranges else ["Accept"]
    headers = {name: request.headers[name] for name in names if name in request.headers}
    try:
        answer = urllib.request.urlopen(
            urllib.request.Request(f"http://{upstream}{request.path}", headers=headers)
        )
    except urllib.error.HTTPError as refusal:
        answer = refusal
    with answer:
        body = answer.read()
        digest = {name: value for name, value in answer.headers.items() if name == "Docker-Content-Digest"}
        reply(request, answer.status, body[:cut], len(body), **digest)


class Tokens:
    """Grants pulls of `public/…` to anyone, and of all else to one user or one refresh token."""

    def __init__(self, home, realm):
        self.key, certificate = home / "signer.key", home / "signer.pem"
        sh(
            f"openssl req -x509 -days 2 -newkey rsa:2048 -nodes -subj /CN=signer -keyout {self.key} -out {certificate}"
        )
        self.chain = ["".join(certificate.read_text().splitlines()[1:-1])]
        self.auth = {
            "token": {"realm": realm, "service": "tests", "issuer": "tests", "rootcertbundle": certificate}
        }

    def handle(self, request):
        form = request.rfile.read(int(request.headers["Content-Length"] or 0)).decode()
        fields = dict(urllib.parse.parse_qsl(form or urllib.parse.urlsplit(request.path).query))
        offered = request.headers["Authorization"] or fields.get("refresh_token")
        if offered not in (None, "Basic " + base64.b64encode(b"ada:s3cret").decode(), "refresh-me"):
            return reply(request, 401)
        name = fields["scope"].split(":")[1]
        actions = ["pull"] if offered or name.startswith("public/") else []
        now = int(time.time())
        claims = {"iss": "tests", "aud": fields["service"], "nbf": now - 60, "exp": now + 600}
        claims["access"] = [{"type": "repository", "name": name, "actions": actions}]

        def encode(data):
            return base64.urlsafe_b64encode(data).rstrip(b"=")

        signed = b".".join(
            encode(json.dumps(part).encode()) for part in ({"alg": "RS256", "x5c": self.chain}, claims)
        )
        command = [shutil.which("openssl"), "dgst", "-sha256", "-sign", self.key]
        token = (
            signed
            + b"."
            + encode(subprocess.run(command, input=signed, capture_output=True, check=True).stdout)
        )
        return reply(request, 200, json.dumps({"access_token" if form else "token": token.decode()}).encode())
