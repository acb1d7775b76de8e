"""What each call of the API has to do with a client's objects. test_owners.py fails for a call that is not here."""

from dataclasses import dataclass


@dataclass
class Objects:
    sandbox: str
    sandbox_name: str
    environment: str
    snapshot: str
    snapshot_name: str
    secret: str
    login: str
    tunnel: str
    token: str


# These name no object, and tell of none.
NEUTRAL = {
    "Health/Check",
    "Health/Watch",
    "NodeAdmin/ListAdminNodes",
    "NodeAdmin/GetNodeCapabilitySnapshot",
    "SecretControl/CreateSecret",
    "Agent/CheckAdmission",
    "Agent/GetImportProgress",
}
# These are refused whole.
NODE_WIDE = {
    "AdminReliability/CheckConsistency",
    "AdminReliability/GetAdminReliabilityHealth",
    *(
        f"Agent/{name}"
        for name in ("GetStatus", "CheckHost", "SetDraining", "ListImages", "RemoveImage", "PruneImages")
    ),
}
# The request that lists the most, and the kind of object that it shows.
LISTS = {
    "EnvironmentControl/ListEnvironments": ({}, "environment"),
    "RunControl/ListRuns": ({}, "sandbox"),
    "Sandboxes/DescribeSandboxes": ({"with_ended": True}, "sandbox"),
    "Snapshots/ListSnapshots": ({"all": True}, "snapshot"),
    "SecretControl/ListSecrets": ({}, "secret"),
    "TunnelControl/ListTunnelSessions": ({"include_terminal": True}, "tunnel"),
    "Agent/ReadEgressLog": ({}, "sandbox"),
}


def naming(it, own):
    """Each call, with each request by which it can name one of `it`. `own` is the caller's. What removes comes last."""
    calls, spec = [], {"argv": ["true"]}
    for sandbox in (it.sandbox, it.sandbox[:10], it.sandbox_name):
        calls.append(("RunControl/GetRun", {"run_id": sandbox}))
    at = {"allocation_id": it.sandbox}
    file, tar = at | {"path": "/tmp/f"}, {"path": "/tmp", "format": 1, "symlink_policy": 1}
    for method, request in {
        "Exec": at | {"spec": spec},
        "Process": {"open": at | {"spec": spec}},
        "ReadOutput": at,
        "CapabilityStatus": at,
        "WriteFile": file,
        "StatFile": file,
        "ReadFile": file,
        "Exists": file,
        "Touch": file,
        "Chmod": file | {"mode": 0o600},
        "ListDir": at | {"path": "/tmp"},
        "Mkdir": at | {"path": "/tmp/d"},
        "Copy": at | {"src_path": "/tmp/f", "dst_path": "/tmp/g"},
        "Move": at | {"src_path": "/tmp/g", "dst_path": "/tmp/h"},
        "Remove": file,
        "UploadArchive": {"open": at | tar},
        "DownloadArchive": at | tar,
        "GetSealedOutputManifest": at,
        "DownloadSealedOutput": at | {"output_id": "none"},
    }.items():
        calls.append((f"NodeSandbox/{method}", request))

    def runs(environment=own.environment, labels=None, **config):
        run = {"environment_id": environment, "config": spec | config, "labels": labels or {}}
        return [("RunControl/CreateRun", run), ("Agent/CreateSandbox", {"run": run})]

    header = {"holdfast/inject-header": f"api.test:X-Key=secret:{it.secret}/key"}
    calls += runs(it.environment) + runs(labels=header)
    calls += runs(secret_env=[{"name": "A", "secret_id": it.secret, "key": "key"}])
    calls += runs(secret_files=[{"path": "/a", "secret_id": it.secret, "key": "key"}])
    for name in (it.snapshot, it.snapshot_name):
        image = f"snapshot:{name}"
        calls += runs(image_mounts=[{"image": image, "target": "/m"}])
        calls += [
            ("EnvironmentControl/CreateEnvironment", {"spec": {"image": {"ref": image}}}),
            ("Sandboxes/ForkSandbox", {"id": image}),
            ("Snapshots/ExportSnapshot", {"name": name}),
            ("Snapshots/PushSnapshot", {"name": name, "reference": "127.0.0.1:9/none"}),
        ]
    by_id, session = {"id": it.sandbox}, {"session_id": it.tunnel}
    login = {"ref": "template:box", "registry_credential_id": it.login}
    return [
        *calls,
        ("EnvironmentControl/CreateEnvironment", {"spec": {"image": login}}),
        ("EnvironmentControl/GetEnvironment", {"environment_id": it.environment}),
        ("NodeAdmin/GetAllocationCapabilityDiagnostics", at),
        ("SecretControl/GetSecret", {"secret_id": it.secret}),
        ("Sandboxes/DescribeSandboxes", {"ids": [it.sandbox]}),
        ("Sandboxes/ExtendSandbox", by_id | {"timeout_seconds": 900}),
        ("Sandboxes/PauseSandbox", by_id),
        ("Sandboxes/UnpauseSandbox", by_id),
        ("Sandboxes/ForwardPort", by_id | {"port": 9}),
        ("Sandboxes/SetEgressPolicy", by_id | {"network": {"mode": "NETWORK_MODE_ISOLATED"}}),
        ("Sandboxes/SetEgressPolicy", {"id": own.sandbox, "labels": header}),
        ("Snapshots/CreateSnapshot", {"sandbox": it.sandbox, "name": "further"}),
        ("Agent/AttachInput", {"open": at}),
        ("Agent/SignalSandbox", by_id | {"signal": 18}),
        ("Agent/ReadEgressLog", by_id),
        ("Agent/SuggestEgressPolicy", by_id),
        ("TunnelControl/GetTunnelSession", session),
        ("TunnelControl/ListTunnelSessionEvents", session),
        ("TunnelControl/InspectTunnelSession", session),
        ("TunnelControl/RenewTunnelSession", session | {"client_token": it.token}),
        ("TunnelRelay/ConnectPeer", {"peer_open": session | {"peer_kind": 1, "token": it.token}}),
        ("TunnelControl/RevokeTunnelSession", session),
        ("Sandboxes/ForkSandbox", by_id),
        ("TunnelControl/CreateTunnelSession", at),
        ("Agent/StopSandbox", by_id),
        ("RunControl/CancelRun", {"run_id": it.sandbox}),
        ("RunControl/WatchRun", {"run_id": it.sandbox}),
        ("Sandboxes/RemoveSandbox", by_id),
        ("Snapshots/RemoveSnapshot", {"name": it.snapshot_name}),
        ("SecretControl/DeleteSecret", {"secret_id": it.secret}),
        ("EnvironmentControl/DeleteEnvironment", {"environment_id": it.environment}),
    ]
