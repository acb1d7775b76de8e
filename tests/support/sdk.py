"""The published SDK against one agent: sync or async, over the socket or over mutual TLS."""

import asyncio
import contextlib
import importlib
import inspect
import json
import subprocess
import sys
from pathlib import Path

from axern_sdk import AsyncAxernClient, AsyncSandbox, AxernClient, Sandbox

from vm import ASSETS, REPO

from .agent import Agent

ENDPOINT = "127.0.0.1:25000"
VERSIONS = (REPO / "tests/sdks.txt").read_text().split()
NEWEST = VERSIONS[-1]


def dialect_of(version):
    minor = int(version.split(".")[1])
    return "A" if minor < 8 else "B" if minor < 10 else "C"


def path_of(version):
    """The environment in which Python finds that version."""
    return {
        "PYTHONPATH": str(ASSETS / "sdks" / version),
        "PYTHONSAFEPATH": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
    }


def try_in_sdk(version, endpoint, function, *arguments):
    command = [sys.executable, Path(__file__).with_name("sdk_session.py"), endpoint, function, *arguments]
    return subprocess.run(command, env=path_of(version), capture_output=True, text=True, timeout=120)


def in_sdk(version, *call):
    done = try_in_sdk(version, *call)
    assert done.returncode == 0, f"{version}: {done.stderr}"
    return json.loads(done.stdout)


def agent_with_tls(home, config=""):
    """Not yet started. Its client's context is in `home`/client."""
    agent = Agent(home, f'api.listen = "{ENDPOINT}"\napi.tls_dir = "{home}/tls"\n{config}')
    made = agent.cli("context", "--config", agent.config, home / "client")
    assert (made.stdout, made.stderr) == (f"{home}/client/config.json\n", "")
    agent.context = made.stdout.strip()
    return agent


def environment_of(agent, image):
    """For a remote client, which may name no file of the node's."""
    agent.ok("pull", image)
    with contextlib.closing(AxernClient(f"unix:{agent.socket}")) as client:
        return client.create_environment(image_ref=str(image)).id


def own_package():
    """holdfast for Python, from the checkout."""
    sys.path.insert(0, str(REPO / "clients/python"))
    try:
        return importlib.import_module("holdfast")
    finally:
        sys.path.pop(0)


class Awaited:
    """Lets one test drive both halves of the SDK: each call on an async object is run to its end."""

    def __init__(self, target, loop):
        self._target, self._loop = target, loop

    def __getattr__(self, name):
        found = getattr(self._target, name)
        return (
            (lambda *arguments, **options: self._settle(found(*arguments, **options)))
            if callable(found)
            else found
        )

    def _settle(self, result):
        if inspect.isawaitable(result):
            result = self._loop.run_until_complete(result)
        if inspect.isasyncgen(result):
            return self._iterate(result)
        return Awaited(result, self._loop) if type(result).__name__.startswith("Async") else result

    def _iterate(self, generator):
        while (item := self._loop.run_until_complete(anext(generator, None))) is not None:
            yield item


class Sdk:
    def __init__(self, agent, is_async, is_remote):
        self.is_remote, self._made = is_remote, []
        self._loop = asyncio.new_event_loop() if is_async else None
        kind = AsyncAxernClient if is_async else AxernClient

        def connect():
            return kind.from_context(agent.context) if is_remote else kind(f"unix:{agent.socket}")

        async def connect_in_the_loop():
            return connect()

        self._client = self._loop.run_until_complete(connect_in_the_loop()) if is_async else connect()
        self.client = self._wrap(self._client)

    def _wrap(self, target):
        return Awaited(target, self._loop) if self._loop else target

    def sandbox(self, image="", **options):
        self._made.append(
            self._wrap((AsyncSandbox if self._loop else Sandbox)(client=self._client, image=image, **options))
        )
        self._made[-1].start()
        return self._made[-1]

    def close(self):
        for sandbox in self._made:
            sandbox.close()
        self.client.close()
        if self._loop:
            self._loop.close()
