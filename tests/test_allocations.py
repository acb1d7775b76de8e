"""NodeLifecycle, and what the summary says of allocations."""

import base64
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import bcrypt

from support import registries
from support.agent import runsc_wrapper
from support.cluster import IMAGE, LISTENER, REGISTRY, Lifecycle, diagnostic, refusal
from support.contract import SECOND, name_of, states_of
from support.control_plane import ACTIVE, STARTING, STOPPED
from support.system import HAS_CGROUP_V2, processes_mentioning, sh, wait_for

STRICT, STORAGE, BRIDGE = "STRICT_EGRESS_ENFORCEMENT", "RUNSC_EPHEMERAL_STORAGE_HARD_LIMIT", "NETWORK_BRIDGE"
ONE_DOMAIN = {"egress_policy": {"strict": {"allowed_domains": ["api.test"]}}}


def test_enrol_report_create_lose_a_capability_stop_report_delete(cluster):
    plane, agent, lifecycle = cluster.join()
    assert plane.calls["ReportNode"][-1][1].target == LISTENER
    before = agent.footprint()
    created = lifecycle.create("run-1", "echo up; sleep 600", network=ONE_DOMAIN)
    healthy = dict.fromkeys([STRICT, STORAGE, BRIDGE], "HEALTHY")
    assert (created.id, states_of(created.verified)) == ("run-1", healthy)
    wait_for(lambda: plane.states("run-1") == [STARTING, ACTIVE] and plane.conditions["run-1"], 2)
    wait_for(lambda: plane.reports[-1].summary.components.agent.running == ["run-1"], 2)
    agent.wait_for_output("run-1", "up")
    assert " run-1 " in agent.cli("ps").stdout

    reported = len(plane.reports)
    sh(f"{agent.in_gateway} nft flush ruleset")
    ending = plane.await_ending("run-1", 7)
    assert (ending.exit_code, diagnostic(ending)) == (137, "CAPABILITY_ENFORCEMENT_LOST")
    assert [states_of(plane.conditions["run-1"][at])[STRICT] for at in (0, -1)] == ["HEALTHY", "FAILED"]
    state = lifecycle.get("run-1")
    assert (state.state, state.message, states_of(state.verified)[STRICT]) == (
        STOPPED,
        ending.message,
        "FAILED",
    )
    wait_for(lambda: any(BRIDGE not in report.available for report in plane.reports[reported:]))

    for _ in range(2):
        lifecycle.delete("run-1")
        assert refusal(lifecycle.get, "run-1").startswith("NOT_FOUND")
    summary = plane.next().summary
    assert (summary.components.agent.active, summary.pools.slots.using) == ([], 0)
    assert agent.cli("logs", "run-1").stdout == "up\n" and cluster.link()["unsentReports"] == 0
    agent.cli("images", "prune")
    wait_for(lambda: agent.footprint() == before, describe=lambda: (agent.footprint(), before))


def test_its_policy_can_only_be_narrowed_here(cluster):
    _, agent, lifecycle = cluster.join()
    given = states_of(lifecycle.create("run-1", network=ONE_DOMAIN).verified)
    for flags, is_narrower, is_reached in [
        (["--allow-domain", "*.test"], False, True),
        (["--unrestricted"], False, True),
        (["--allow-domain", "api.test:80"], True, True),
        (["--deny-all"], True, False),
        (["--allow-domain", "api.test"], False, False),
    ]:
        done = agent.cli("egress", "set", "run-1", *flags)
        assert (done.returncode == 0, "only be narrowed" in done.stderr) == (is_narrower, not is_narrower)
        assert (agent.cli("exec", "run-1", "wget", "-qO-", "api.test").returncode == 0) == is_reached
    assert states_of(lifecycle.get("run-1").verified) == given
    assert lifecycle.create("run-1", network=ONE_DOMAIN).id == "run-1"


def test_a_change_of_capability_arrives_within_a_second(cluster, tmp_path):
    runsc = runsc_wrapper(tmp_path / "runsc", "")
    plane, _, _ = cluster.join(f'runsc = "{runsc}"')
    delays = []
    for body, is_available in [("[[ $* == *--bundle* ]] && exit 1", False), ("", True)] * 2:
        plane.next()
        runsc_wrapper(runsc, body)
        report = plane.next(lambda report, wanted=is_available: (STORAGE in report.available) == wanted)
        [test] = [one for one in report.summary.snapshot.observations if "EPHEMERAL_ENF" in name_of(one)]
        delays.append((report.received_ns - test.observed_at.ToNanoseconds()) / SECOND)
    print("from observation to receipt, in seconds:", delays)
    assert max(delays) < 1


def test_the_summary_counts_local_sandboxes_and_allocations_alike(cluster, busybox):
    plane, agent, lifecycle = cluster.join(
        "capacity.max_sandboxes = 2", HOLDFAST_CONTROL_PLANE_ADVERTISE="n1.test:1"
    )
    local = agent.detach(busybox, "sleep 600")
    lifecycle.create(
        "a", resources={"requests": {"memory_bytes": 1 << 20}, "limits": {"ephemeral_storage_bytes": 8 << 20}}
    )
    assert refusal(lifecycle.create, "b").startswith("RESOURCE_EXHAUSTED")
    agent.cli("drain")
    summary = plane.next(lambda report: report.summary.state == 2).summary
    assert set(summary.components.agent.running) == {local, "a"} and summary.pools.slots.idle == 0
    assert plane.calls["ReportNode"][-1][1].target == "n1.test:1"
    [storage], disk = summary.diagnostics.storage, os.statvfs(agent.state_dir)
    assert (storage.capacity, storage.inodes) == (disk.f_blocks * disk.f_frsize, disk.f_files)
    assert storage.collected and storage.allocatable == storage.capacity - storage.reserve
    assert storage.filesystem == sh(f"findmnt -no FSTYPE -T {agent.state_dir}").split()[-1]
    assert (storage.charged, storage.allocations, summary.diagnostics.memory.committed) == (
        264 << 20,
        2,
        257 << 20,
    )
    assert refusal(lifecycle.create, "b").startswith("UNAVAILABLE") and plane.states(local) == []
    lifecycle.delete("a")
    agent.cli("resume")
    lifecycle.create("b")


def test_create_is_idempotent_and_an_id_is_used_once(cluster):
    plane, agent, lifecycle = cluster.join()
    secret = {"secret_env": [{"key": "KEY", "value": "one"}]}
    with ThreadPoolExecutor(6) as pool:
        assert {one.id for one in pool.map(lambda _: lifecycle.create("a", **secret), range(6))} == {"a"}
    assert refusal(lifecycle.create, "a", secret_env=[{"key": "KEY", "value": "two"}]).startswith(
        "ALREADY_EXISTS"
    )
    agent.stop(signal.SIGKILL)
    agent.start()
    lifecycle.create("a", ttl=30, credential={"json": "{}"}, **secret)
    assert refusal(lifecycle.create, "a", "sleep 601", **secret).startswith("ALREADY_EXISTS")

    lifecycle.create("short", "exit 3")
    assert (plane.await_ending("short").exit_code, diagnostic(plane.ending("short"))) == (3, "PROCESS_EXITED")
    lifecycle.create("short", "exit 3")
    for name in "short", "overtaken":
        lifecycle.delete(name)
        assert "an id is used only once" in refusal(lifecycle.create, name, "exit 3")
    for _ in range(2):
        assert "it did not start" in refusal(lifecycle.create, "broken", argv=["/absent"])
    assert (
        diagnostic(plane.await_ending("broken")) == "RUNTIME_START_ERROR" and not plane.conditions["broken"]
    )
    assert sorted(one["allocationId"] for one in agent.ps("--all")) == ["a", "broken", "short"]


def test_requirements_are_derived_and_bad_requests_leave_nothing(cluster, busybox, tmp_path):
    plane, agent, lifecycle = cluster.join()
    bind = {"type": "bind", "source": str(tmp_path), "target": "/data"}
    cases = [
        ({"extensions": [{"capability": {"name": "example.com/gpu", "value": "a"}}]}, "FAILED_PRECONDITION"),
        ({"ttl": 0}, "INVALID_ARGUMENT: execution_lease_ttl_seconds"),
        ({"node_id": "n2"}, "PERMISSION_DENIED: this node is n1"),
        ({"image": ""}, "INVALID_ARGUMENT: image_descriptor"),
        ({"image": f"{REGISTRY}/absent"}, "FAILED_PRECONDITION: image"),
        ({"digest": "sha256:" + "0" * 64}, "FAILED_PRECONDITION: image"),
        ({"image": busybox}, "PERMISSION_DENIED"),
        ({"rootfs": "/"}, "PERMISSION_DENIED"),
        ({"stdout_path": "/etc/passwd"}, "INVALID_ARGUMENT: stdout_path"),
        ({"mounts": [bind]}, "INVALID_ARGUMENT: the mount"),
        ({"mounts": [bind | {"options": ["ro"]}]}, "PERMISSION_DENIED"),
        ({"network": {"mode": 3}}, "PERMISSION_DENIED"),
        ({"network": {"egress_policy": {"strict": {"allowed_domains": ["a b"]}}}}, "INVALID_ARGUMENT"),
        ({"secret_files": [{"path": "/s", "mode": 0o4755}]}, "INVALID_ARGUMENT: the mode"),
        ({"credential": {"json": "{"}}, "INVALID_ARGUMENT: registry_credential"),
    ]
    if not HAS_CGROUP_V2:
        cases.append(({"resources": {"limits": {"memory_bytes": 128 << 20}}}, "FAILED_PRECONDITION"))
    for options, start in cases:
        assert refusal(lifecycle.create, "a", **options).startswith(start), options
    for name in "", "a\nb", "a" * 254:
        assert refusal(lifecycle.create, name).startswith("INVALID_ARGUMENT: allocation_id")
    assert agent.ps("--all") == [] and plane.observations == []
    assert f"allocation a is refused: image {REGISTRY}/absent" in agent.log.read_text()

    # It lists one that the node lacks and the sandbox does not need, and none of those that it does.
    digest = sh(f"skopeo inspect --tls-verify=false --format '{{{{.Digest}}}}' docker://{IMAGE}").strip()
    created = lifecycle.create(
        "a", digest=digest, network={"mode": 2}, requirements=[{"key": {"platform": 2}}]
    )
    assert states_of(created.verified) == {STORAGE: "HEALTHY"}
    lifecycle.create("unsized", resources={})
    assert agent.status()["capacity"]["committed"]["memoryBytes"] == (4096 + 64) << 20


def test_secrets_and_credentials_are_used_and_never_kept(cluster, cluster_registry):
    _, agent, lifecycle = cluster.join('log_level = "trace"')
    (cluster.home / "users").write_bytes(b"ada:" + bcrypt.hashpw(b"open-sesame", bcrypt.gensalt(4)))
    private, login = "127.0.0.1:5011", base64.b64encode(b"ada:open-sesame").decode()

    def options(auth):
        return {
            "image": f"{private}/busybox",
            "image_mounts": [{"image": f"{private}/busybox", "target": "/tools"}],
            "credential": {
                "json": json.dumps({"auths": {private: {"auth": auth}}, "credsStore": "never-run"})
            },
            "secret_env": [{"key": "KEY", "value": "hush-one"}],
            "secret_files": [{"path": "/a", "content": b"hush-two", "mode": 0o640}, {"path": "/b"}],
        }

    script = "echo $KEY $(cat /a) | rev; stat -Lc %a /a /b; ls /tools; sleep 600"
    with registries.registry(
        cluster_registry, private, auth={"htpasswd": {"realm": "r", "path": cluster.home / "users"}}
    ):
        assert "the request's credentials" in refusal(lifecycle.create, "a", script, **options("YTpi"))
        lifecycle.create("a", script, **options(login))
        assert "has no credentials" in refusal(lifecycle.create, "b", image=f"{private}/busybox")
    agent.wait_for_output("a", "owt-hsuh eno-hsuh\n640\n400\nbin\n")
    search = f"grep -rlD skip -e hush- -e open-sesame -e {login}"
    assert sh(f"cd {agent.state_dir}; {search} {agent.log} holdfast.db* sandboxes/*/*.json || :") == ""
    assert not processes_mentioning("hush-")


def test_delete_gives_its_grace_and_keeps_the_output_for_as_long_as_asked(cluster):
    plane, agent, lifecycle = cluster.join('retention.time = "1s"')
    lifecycle.create("a", "trap 'sleep 1; echo tidy; exit 5' TERM; echo up; while :; do sleep 0.1; done")
    agent.wait_for_output("a", "up")
    began = time.monotonic()
    lifecycle.delete("a", timeout=20, output_expires_ns=time.time_ns() + 12 * SECOND)
    assert (plane.await_ending("a").exit_code, diagnostic(plane.ending("a"))) == (
        5,
        "OPERATOR_FORCE_TERMINATED",
    )
    assert agent.cli("logs", "a").stdout == "up\ntidy\n"
    wait_for(lambda: not agent.ps("--all"))
    assert time.monotonic() - began > 11.9 and "used only once" in refusal(lifecycle.create, "a")


def test_on_the_local_socket_of_a_node_with_no_control_plane(agent, busybox):
    local = Lifecycle(agent.channel)
    local.create("free", image=busybox, ttl=0)
    local.create("leased", image=busybox, ttl=2)
    wait_for(lambda: diagnostic(local.get("leased")) == "EXECUTION_LEASE_EXPIRED", 5)
    assert local.get("free").state == ACTIVE
    assert "not image_digest" in refusal(local.create, "other", image=busybox, digest="sha256:" + "0" * 64)
    local.delete("free")
    assert agent.ps() == []
