"""`egress log`, `egress check` and `egress suggest`."""

import json
import os
import pty
import re
import signal

import pytest

from support import sandboxed
from support.agent import holdfast
from support.outside import MOCK, NODE, PRIVATE, WEB
from support.system import wait_for

POLICY = ["--allow-domain", "*.api.test", "--allow-cidr", f"{WEB},tcp,7000-7000,9000-9100"]
URLS = [
    "x.api.test",
    f"{WEB}:7000",
    "other.test",
    "x.api.test:7001",
    f"--resolve myapi.test:443:{WEB} -k https://myapi.test",
]
SCRIPT = "; ".join(f"curl -4 -fs -m 5 -o /dev/null {url}; echo $?" for url in URLS)


def essence(entries):
    return [
        (
            one["verdict"],
            one["protocol"],
            one["name"],
            one["address"],
            one["port"],
            one["rule"] or one["code"],
        )
        for one in entries
    ]


def test_the_log_has_each_verdict_with_its_rule_or_reason_in_order(agent, debian):
    agent.run(debian, f"{SCRIPT}; curl -s {NODE}:22", *POLICY)
    sandbox = agent.latest()
    entries = agent.egress_log(sandbox[:6])
    assert list(dict.fromkeys(essence(entries))) == [
        ("allow", "dns", "x.api.test", None, 53, "*.api.test"),
        ("allow", "http", "x.api.test", WEB, 80, "*.api.test"),
        ("allow", "tcp", "x.api.test", WEB, 7000, f"{WEB}/32,tcp,7000"),
        ("deny", "dns", "other.test", None, 53, "NAME_NOT_ALLOWED"),
        ("deny", "tcp", "x.api.test", WEB, 7001, "NO_RULE"),
        ("deny", "tls", "myapi.test", WEB, 443, "NAME_NOT_ALLOWED"),
        ("deny", "tcp", None, NODE, 22, "NODE_ADDRESS"),
    ]
    assert {one["sandbox"] for one in entries} == {sandbox}
    assert all(bool(one["reason"]) == (one["verdict"] == "deny") for one in entries)
    heading, *lines = agent.cli("egress", "log", "--denied", sandbox).stdout.splitlines()
    assert heading.split() == ["TIME", "SANDBOX", "VERDICT", "PROTO", "NAME", "ADDRESS", "PORT", "WHY"]
    assert lines[-1].split()[1:8] == [sandbox, "deny", "tcp", "-", NODE, "22", "NODE_ADDRESS:"]
    unknown = agent.cli("egress", "log", "zzz")
    assert (unknown.returncode, unknown.stdout) == (1, "") and "there is no sandbox" in unknown.stderr


def test_what_is_allowed_and_does_not_work_says_so_and_gets_no_rule(agent, debian, outside):
    outside.dns.zone["silent.api.test"] = ["60 A 198.51.100.99"]
    outside.dns.zone["closed.api.test"] = [f"60 A {MOCK}"]
    outside.dns.ignores = re.compile("slow.api.test")
    try:
        script = (
            "for name in missing closed slow silent; do timeout 1 curl -4 -s https://$name.api.test; done"
        )
        agent.run(debian, script, *POLICY)
    finally:
        outside.dns.ignores = None
    failures = {
        one["name"]: one["code"]
        for one in agent.egress_log(agent.latest())
        if one["code"] and one["verdict"] == "allow"
    }
    codes = {
        "missing": "NO_SUCH_NAME",
        "closed": "UNREACHABLE",
        "slow": "RESOLVER_FAILED",
        "silent": "UNREACHABLE",
    }
    assert failures == {f"{name}.api.test": code for name, code in codes.items()}
    agent.run(debian, "curl -s missing.api.test")
    suggestion = agent.cli("egress", "suggest", agent.latest()).stdout
    assert "allowed_domains = []" in suggestion and "missing.api.test: the node's resolver says" in suggestion


def test_following_all_sandboxes_or_one_until_it_ends(agent, busybox):
    with agent.popen("egress", "log", "-f", "--json") as everything:
        sandbox = agent.detach(busybox, "nslookup first.test; sleep 2; nslookup last.test", *POLICY)
        one = agent.cli("egress", "log", "-f", sandbox)
        assert one.returncode == 0 and one.stdout.index("first.test") < one.stdout.index("last.test")
        assert (
            next(line for line in map(json.loads, everything.stdout) if line["name"] == "last.test")[
                "sandbox"
            ]
            == sandbox
        )
        everything.terminate()


def look_up(labels, count):
    import socket
    import time

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
        udp.settimeout(5)
        udp.connect(("192.0.2.1", 53))
        for label in [*labels, *(b"n%d" % n for n in range(count))]:
            udp.send(
                bytes.fromhex("000101000001000000000000") + bytes([len(label)]) + label + b"\4test\0\0\1\0\1"
            )
            udp.recv(999)
            time.sleep(0.0005)


def test_a_sandboxs_names_stay_text_and_its_log_is_bounded(agent, debian):
    labels = [b"\x1b[2J\r\n\x9b", b'a", "*', b"*", "\u202e".encode()]
    sandboxed.call(agent, debian, POLICY, look_up, labels, 3000)
    sandbox = agent.latest()
    entries = agent.egress_log(sandbox)
    assert [one["name"] for one in entries[:3]] == [
        "\\027\\0912j\\013\\010\\155.test",
        "a\\034\\044\\032\\034\\042.test",
        "\\042.test",
    ]
    assert len(entries) == 1024 and sum(one["count"] + one["omitted"] for one in entries) == 3004
    assert (
        sum(file.stat().st_size for file in (agent.state_dir / "sandboxes" / sandbox / "egress").iterdir())
        <= 768 << 10
    )
    for command in ("log", "suggest"):
        text = agent.cli("egress", command, sandbox).stdout
        assert text.replace("\n", "").isprintable() and text.count("*") == text.count("*.api.test")


def test_the_log_outlives_egressd_and_the_agent(new_agent, busybox):
    agent = new_agent().start()
    sandbox = agent.detach(
        busybox, "for i in $(seq 600); do timeout 1 nslookup -type=a n$i.test; sleep 0.1; done", *POLICY
    )
    before = wait_for(lambda: agent.egress_log(sandbox))
    os.kill(agent.egressd_pid(), signal.SIGKILL)
    agent.stop()
    agent.start()
    seen = len(agent.egress_log(sandbox))
    wait_for(lambda: len(agent.egress_log(sandbox)) > seen)
    assert agent.egress_log(sandbox)[: len(before)] == before


@pytest.mark.parametrize("flags", [POLICY, []], ids=["strict", "unrestricted"])
def test_a_suggested_policy_makes_the_same_work_succeed_and_opens_no_more(agent, debian, tmp_path, flags):
    script = f"{SCRIPT}; curl -s {NODE}:22"
    agent.run(debian, script, *flags)
    suggestion = agent.cli("egress", "suggest", agent.latest()).stdout
    assert '"other.test", # new' in suggestion and f"{NODE} port 22: the address is the node's" in suggestion
    (tmp_path / "policy.toml").write_text(suggestion)
    # An unrestricted sandbox's connections are not read, so a name that it never looked up is not seen.
    last = "0" if flags else "35"
    assert agent.run(debian, script, "--policy", tmp_path / "policy.toml").stdout.split() == [*"0000", last]
    for destination in ("alias.test", f"{WEB}:22", f"{MOCK}:7001"):
        assert holdfast("egress", "check", "--policy", tmp_path / "policy.toml", destination).returncode == 1


def test_a_failed_run_on_a_terminal_points_to_the_log(agent, busybox):
    ours, theirs = pty.openpty()
    with agent.popen("run", *POLICY, busybox, "nslookup", "other.test", stderr=theirs) as run:
        assert run.wait(60) == 1
    os.close(theirs)
    assert f"holdfast egress log {agent.latest()}" in os.read(ours, 65536).decode()
    os.close(ours)


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ([*POLICY, "https://X.api.test/path"], 0, "allow tcp x.api.test:443: by the rule *.api.test"),
        ([*POLICY, "api.test"], 1, "deny tcp api.test:443: NAME_NOT_ALLOWED"),
        ([*POLICY, f"{WEB}:9050"], 0, f"by the rule {WEB}/32,tcp,9000-9100"),
        ([*POLICY, "x.api.test:7000"], 1, "give its address with --address"),
        ([*POLICY, "x.api.test:7000", "--address", WEB], 0, f"{WEB}/32,tcp,7000"),
        ([*POLICY, "x.api.test", "--address", PRIVATE], 1, "network.allow_private_addresses"),
        ([*POLICY, "udp://x.api.test:443"], 1, "QUIC"),
        ([*POLICY, f"udp://{MOCK}:53"], 0, "the sandbox's own DNS"),
        (["--deny-dns", "*.test", "api.test"], 1, "the rule *.test denies"),
        (["--deny-all", "api.test"], 1, "DENY_ALL"),
        (["http://169.254.169.254/"], 1, "PROTECTED_ADDRESS"),
        (["api.test:0"], 2, '"0" is not a port'),
        (["--policy", "/nowhere", "api.test"], 2, "/nowhere"),
    ],
)
def test_check_needs_no_agent_and_sends_nothing(outside, arguments, code, words):
    outside.arrivals()
    done = holdfast("egress", "check", *arguments, env={"HOLDFAST_SOCKET": "/nowhere"})
    assert done.returncode == code and words in done.stdout + done.stderr, done
    assert outside.arrivals() == []
