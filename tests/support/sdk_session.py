"""A program that any published version of the SDK can run, since one process can load only one.

Its arguments are an endpoint (a socket's, or a context file), a function of this file and that function's
arguments. It prints the function's result as JSON.
"""

import asyncio
import json
import sys
from pathlib import Path

import axern_sdk
import grpc
from axern.control.environment.v1 import environment_pb2 as environments
from axern.control.run.v1 import run_pb2 as runs
from google.protobuf.json_format import MessageToDict
from google.protobuf.unknown_fields import UnknownFieldSet


def connect(endpoint, kind=axern_sdk.AxernClient):
    return kind(endpoint) if endpoint.startswith("unix:") else kind.from_context(endpoint)


def shown(message):
    assert not len(UnknownFieldSet(message)), message
    return MessageToDict(message, preserving_proto_field_name=True)


def sessions(endpoint, image):
    """One sandbox sync and one async. Returns the SDK's version, and each run as it ended."""

    async def in_the_loop():
        client = connect(endpoint, axern_sdk.AsyncAxernClient)
        async with axern_sdk.AsyncSandbox(client=client, image=image) as sandbox:
            assert (await sandbox.exec(["echo", "async"])).stdout == b"async\n"
            run_id = sandbox.run_id
        await client.close()
        return run_id

    client = connect(endpoint)
    with axern_sdk.Sandbox(client=client, image=image) as sandbox:
        sandbox.write_text("/word", "sync")
        assert sandbox.exec(["cat", "/word"]).stdout == b"sync"
        run_id = sandbox.run_id
    return axern_sdk.__version__, [
        shown(next(client.watch_run(one))) for one in (run_id, asyncio.run(in_the_loop()))
    ]


def make_environment(endpoint, image):
    return shown(connect(endpoint).create_environment(image_ref=image, rootfs_readonly=True))


def use_environment(endpoint, environment_id):
    with axern_sdk.Sandbox(client=connect(endpoint), environment_id=environment_id, cwd="/") as sandbox:
        return sandbox.exec(["echo", "ran"]).stdout.decode()


def start_run(endpoint, image):
    client = connect(endpoint)
    environment = client.create_environment(image_ref=image)
    versions = client.watch_run(client.create_run(environment_id=environment.id, argv=["sleep", "600"]).id)
    return shown(next(run for run in versions if run.status == runs.RUN_STATUS_RUNNING))


def get_run(endpoint, run_id):
    return shown(connect(endpoint).runs.GetRun(runs.GetRunRequest(run_id=run_id)).run)


def list_all(endpoint, image=None):
    """With an image, it first makes an environment, which is a sign of its dialect."""
    client = connect(endpoint)
    if image:
        client.delete_environment(client.create_environment(image_ref=image).id)
    found = client.environments.ListEnvironments(environments.ListEnvironmentsRequest()).environments
    return [list(map(shown, each)) for each in (found, client.runs.ListRuns(runs.ListRunsRequest()).runs)]


def named_session(endpoint, image):
    """On a channel whose user agent gives the SDK's version."""
    options = [("grpc.primary_user_agent", f"axern-sdk/{axern_sdk.__version__}")]
    if endpoint.startswith("unix:"):
        channel = grpc.insecure_channel(endpoint, options)
    else:
        context = Path(endpoint)
        files = (context.with_name(name).read_bytes() for name in ("ca.pem", "client.key", "client.pem"))
        endpoint = json.loads(context.read_text())["contexts"]["holdfast"]["endpoint"]
        options.append(("grpc.ssl_target_name_override", "holdfast"))
        channel = grpc.secure_channel(endpoint, grpc.ssl_channel_credentials(*files), options)
    with axern_sdk.Sandbox(client=axern_sdk.AxernClient(endpoint, channel=channel), image=image) as sandbox:
        return sandbox.exec(["echo", "ran"]).stdout.decode()


def through_a_tunnel(endpoint, image, upstream):
    """Returns what the sandbox fetched, sync and async, and the sessions as the node lists them afterwards."""
    from axern.control.tunnel.v1 import tunnel_pb2 as tunnels

    options = {"image": image, "upstream": upstream, "network_policy": axern_sdk.NetworkPolicy.deny_all()}
    script = "for n in 1 2 3; do wget -qO- http://$0/$n | wc -c & done; wait"

    async def in_the_loop():
        client = connect(endpoint, axern_sdk.AsyncAxernClient)
        async with axern_sdk.AsyncSandbox(client=client, remote_port=8000, **options) as sandbox:
            done = await sandbox.exec(["sh", "-c", script, "127.0.0.1:8000"])
        await client.close()
        return done.stdout.decode()

    client = connect(endpoint)
    with axern_sdk.Sandbox(client=client, **options) as sandbox:
        fetched = sandbox.exec(["sh", "-c", script, sandbox.bound_addr]).stdout.decode()
        request = tunnels.ListTunnelSessionsRequest(
            allocation_id=sandbox.allocation_id, include_terminal=True
        )
    return (
        fetched,
        asyncio.run(in_the_loop()),
        list(map(shown, client.tunnels.ListTunnelSessions(request).sessions)),
    )


def with_secrets(endpoint, image, secret_id):
    variables = [
        axern_sdk.SecretEnvVar(name="KEY", secret_id=secret_id, key="key"),
        axern_sdk.SecretEnvVar(name="ABSENT", secret_id=secret_id, key="absent", optional=True),
    ]
    files = [axern_sdk.SecretFile(path="/run/secrets/key", secret_id=secret_id, key="key", mode=0o440)]
    options = {"env": {"KEY": "overruled"}, "secret_env": variables, "secret_files": files}
    with axern_sdk.Sandbox(client=connect(endpoint), image=image, **options) as sandbox:
        return sandbox.exec(
            [
                "sh",
                "-c",
                "echo $KEY ${ABSENT-unset} $(cat /run/secrets/key; echo; stat -Lc %a /run/secrets/key)",
            ]
        ).stdout.decode()


def descriptors(_, *names):
    import importlib

    modules = {name: name.removesuffix(".proto").replace("/", ".") + "_pb2" for name in names}
    return {
        name: importlib.import_module(module).DESCRIPTOR.serialized_pb.hex()
        for name, module in modules.items()
    }


if __name__ == "__main__":
    endpoint, function, *arguments = sys.argv[1:]
    print(json.dumps(globals()[function](endpoint, *arguments)))
