"""Running a test's own Python function in a sandbox."""

import base64
import inspect
import json
import textwrap
import zlib


def program(function, *arguments, helpers=()):
    """A command that prints the function's result as JSON. It may use its own imports and `helpers`."""
    source = "\n".join(textwrap.dedent(inspect.getsource(one)) for one in [*helpers, function])
    call = f"import json\nprint(json.dumps({function.__name__}(*{arguments!r})), flush=True)"
    # One argument holds at most 128 KiB.
    packed = base64.b64encode(zlib.compress(f"{source}\n{call}".encode()))
    return ["python3", "-u", "-c", f"import base64, zlib; exec(zlib.decompress(base64.b64decode({packed})))"]


def call(agent, image, flags, function, *arguments, helpers=()):
    done = agent.cli("run", *flags, image, "--", *program(function, *arguments, helpers=helpers))
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def start(agent, image, flags, function, *arguments, helpers=()):
    """Returns the sandbox's id."""
    done = agent.cli("run", "-d", *flags, image, "--", *program(function, *arguments, helpers=helpers))
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def result(agent, sandbox, **options):
    """Waits for a sandbox from `start`. The result is the last line that it printed."""
    done = agent.cli("logs", "-f", sandbox, **options)
    assert agent.sandbox(sandbox)["exitCode"] == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def exchange(host, port, *pieces, pause=0.2, finish=False):
    """For use in a sandbox: sends the pieces, and returns all that comes back, as Latin-1."""
    import socket
    import time

    with socket.create_connection((host, port), 20) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for n, piece in enumerate(pieces):
            time.sleep(pause if n else 0)
            connection.sendall(piece.encode("latin-1"))
        if finish:
            connection.shutdown(socket.SHUT_WR)
        return connection.makefile("rb").read().decode("latin-1")
