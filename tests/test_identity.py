"""Enrolment, renewal, and who is believed in each direction."""

import signal
import time

import pytest
from grpc import StatusCode as Code

from support.cluster import Lifecycle, refusal
from support.spiffe import CLUSTER, CONTROLD, DAY, GATEWAYD, NODE, Issuer
from support.system import sh, wait_for

HOUR = 3600


def test_a_node_enrols_once_and_keeps_its_key_to_itself(cluster):
    token = cluster.token_file.read_text().strip()
    plane, agent, _ = cluster.join('log_level = "trace"')
    identity = cluster.link()["identity"]
    assert (identity["state"], identity["spiffeId"], identity["problem"]) == ("VALID", NODE, None)
    assert DAY - 60 < agent.metrics()["holdfast_certificate_remaining_seconds"] <= DAY
    assert sh(
        f"cd {agent.state_dir}; stat -c %a identity; grep -rl 'PRIVATE KEY' identity | xargs stat -c '%a %n'"
    ) == ("700\n600 identity/node.pem\n")
    cluster.token_file.unlink()
    agent.stop()
    agent.start()
    plane.next()
    assert [len(plane.calls["EnrollNode"]), len(plane.calls["RenewNodeCertificate"]), len(plane.serials)] == [
        1,
        0,
        1,
    ]
    assert "name its file with --config" in agent.cli("support-bundle", "-o", cluster.home / "other").stderr
    assert agent.cli("support-bundle", "--config", agent.config, "-o", cluster.home / "bundle").stderr == ""
    kept = sh(f"zcat {cluster.home}/bundle | strings; cat {agent.log} {agent.state_dir}/identity/spent")
    assert "controlPlane" in kept and token not in kept and "PRIVATE KEY" not in kept


def test_an_answer_that_is_lost_does_not_cost_the_token(cluster):
    def crash(*_):
        cluster.plane.after.clear()
        cluster.agent.stop(signal.SIGKILL)

    cluster.plane.start().after["EnrollNode"] = crash
    cluster.token_file.rename(cluster.home / "later")
    agent = cluster.node().start()
    assert "is UNENROLLED: there is no file" in cluster.await_words("put an enrolment token in it")
    (cluster.home / "later").rename(cluster.token_file)
    wait_for(lambda: agent.process.poll())
    agent.start()
    wait_for(lambda: cluster.link()["connected"])
    assert len(cluster.plane.calls["EnrollNode"]) == 2


def test_a_used_token_is_refused_and_a_new_one_needs_no_restart(cluster, busybox):
    used = cluster.token_file.read_text().strip()
    cluster.plane.start().tokens[used] = b"another node's CSR"
    agent = cluster.node().start()
    assert used not in cluster.await_words("is unknown or used; put a new token in") + agent.log.read_text()
    assert cluster.link()["identity"]["state"] == "UNENROLLED" and cluster.plane.reports == []
    assert refusal(cluster.lifecycle.get, "a").startswith("UNAVAILABLE")
    assert agent.output(busybox, "echo local") == "local\n"
    cluster.token_file.write_text(f"\ufeff{cluster.plane.new_token()}\r\n")
    cluster.plane.next()
    assert refusal(cluster.lifecycle.get, "a").startswith("NOT_FOUND")


@pytest.mark.parametrize(
    ("uris", "words"),
    [
        (None, "is not from the authority in control_plane.ca_file"),
        ([GATEWAYD], f'is for "{GATEWAYD}", not for {CONTROLD}'),
        (["spiffe://other.test/service/controld"], f"not for {CONTROLD}"),
        ([CONTROLD, NODE], "has none or several"),
        ([], "has none or several"),
    ],
    ids=["another authority", "another service", "another cluster", "two ids", "no id"],
)
def test_no_token_goes_to_a_server_that_is_not_the_control_plane(cluster, uris, words):
    plane = cluster.plane
    plane.server_pair = Issuer().pair(CONTROLD) if uris is None else plane.issuer.pair(*uris)
    plane.start()
    cluster.node().start()
    assert "token" not in cluster.await_words(words)
    assert not any(plane.calls.values())


def test_an_enrolled_node_checks_the_server_too(cluster):
    plane, _, _ = cluster.join()
    plane.stop()
    plane.calls.clear()
    plane.server_pair = plane.issuer.pair(f"spiffe://{CLUSTER}/node/n2")
    plane.start()
    cluster.await_words(f"not for {CONTROLD}")
    assert not any(plane.calls.values())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"node_name": f"spiffe://{CLUSTER}/node/n2"}, f"not for {NODE}"),
        ({"issuer": Issuer()}, "from the authority in"),
    ],
    ids=["for another node", "from another authority"],
)
def test_a_certificate_that_would_not_do_is_not_kept(cluster, change, words):
    vars(cluster.plane.start()).update(change)
    agent = cluster.node().start()
    cluster.await_words(words)
    assert not (agent.state_dir / "identity/node.pem").exists()


def test_a_node_follows_a_change_of_authority_with_a_new_token(cluster):
    plane, _, lifecycle = cluster.join()
    plane.stop()
    plane.issuer = Issuer()
    plane.server_pair, plane.client_roots = plane.issuer.pair(CONTROLD), plane.issuer.pem
    plane.start()
    (cluster.home / "ca.pem").write_bytes(plane.issuer.pem)
    cluster.token_file.write_text(plane.new_token())
    plane.next()
    lifecycle.create("a")


def test_enrolling_at_a_port_that_needs_a_certificate_is_explained(cluster):
    cluster.plane.start()
    cluster.node(identity=f'token_file = "{cluster.token_file}"').start()
    cluster.await_words("set control_plane.enrollment_endpoint")


def test_only_the_control_plane_calls_the_lifecycle(cluster):
    _, _, lifecycle = cluster.join()

    def create_as(*uris, **options):
        return refusal(Lifecycle(lambda: cluster.channel(*uris, **options)).create, "intruder")

    for uris in (
        [GATEWAYD],
        [NODE],
        [CONTROLD, GATEWAYD],
        ["spiffe://other.test/service/controld"],
        [f"{CONTROLD}/x"],
    ):
        assert create_as(*uris).startswith("PERMISSION_DENIED: here only")
    for refused in create_as(), create_as(CONTROLD, issuer=Issuer()), create_as(CONTROLD, seconds=-60):
        assert refused.startswith("UNAVAILABLE")
    for path in "axern.control.run.v1.RunControl/ListRuns", "holdfast.agent.v1.Agent/Status":
        with cluster.channel(CONTROLD) as channel:
            assert refusal(channel.unary_unary(f"/{path}"), b"").startswith("PERMISSION_DENIED")
    lifecycle.create("wanted")
    assert [one["allocationId"] for one in cluster.agent.ps("--all")] == ["wanted"]


def test_the_certificate_is_renewed_in_its_last_eight_hours(cluster):
    def at_renewal(*_):
        cluster.plane.lifetime = DAY
        before.append((cluster.agent.state_dir / "identity/node.pem").read_text())

    before = []
    cluster.plane.lifetime, cluster.plane.before["RenewNodeCertificate"] = 8 * HOUR + 8, at_renewal
    plane, agent, lifecycle = cluster.join()
    plane.leases["a"] = 6
    lifecycle.create("a", ttl=6)
    wait_for(lambda: len(plane.serials) == 2)
    [(enrolled, _)], [(renewed, _)] = plane.calls["EnrollNode"], plane.calls["RenewNodeCertificate"]
    assert 7 <= renewed - enrolled < 13
    own = agent.state_dir / "identity/node.pem"
    wait_for(lambda: before[0][:150] != own.read_text()[:150], 5, lambda: "the key is not new")
    shown = sh(
        "openssl s_client -connect 127.0.0.1:24001 </dev/null 2>/dev/null | openssl x509 -noout -serial"
    )
    assert int(shown.split("=")[1], 16) == plane.serials[1]
    assert lifecycle.get("a").state == 3


def test_an_expired_node_and_a_revoked_one_say_so_and_take_a_new_token(cluster):
    # The failed renewal shows only until the certificate expires, and a busy host is slow to join.
    cluster.plane.lifetime = 24
    cluster.plane.before["RenewNodeCertificate"] = lambda _, context: context.abort(
        Code.INTERNAL, "no signer"
    )
    plane, _, _ = cluster.join()
    cluster.await_words("cannot get a certificate: renewing it: it answered Internal: no signer")
    assert "has EXPIRED, at" in cluster.await_words("has been used; put a new one there")
    plane.lifetime = DAY
    cluster.token_file.write_text(plane.new_token())
    wait_for(lambda: len(plane.serials) == 2)

    plane.revoked.add(plane.serials[1])
    assert "the node is revoked" in cluster.await_words(f"{NODE} is REVOKED")
    cluster.await_words("has been used; put a new one there")
    cluster.token_file.write_text(plane.new_token())
    wait_for(lambda: len(plane.serials) == 3 and cluster.link()["connected"])
    assert cluster.link()["identity"]["state"] == "VALID" and len(plane.calls["EnrollNode"]) == 3


def test_a_given_certificate_is_checked_and_followed(cluster):
    own = cluster.home / "own.pem"
    files = f'cert_file = "{own}"\nkey_file = "{own}"'
    own.write_bytes(b"".join(cluster.plane.issuer.pair(GATEWAYD)))
    refused = cluster.node(identity=files)
    assert f"not for {NODE}" in refused.cli("serve", "--config", refused.config).stderr

    own.write_bytes(b"".join(cluster.plane.issuer.pair(NODE)))
    plane, _, lifecycle = cluster.join(identity=files)
    own.write_text("half written")
    cluster.await_words("holds no PEM certificate")
    lifecycle.create("a")
    own.write_bytes(b"".join(plane.issuer.pair(NODE)))
    wait_for(lambda: len(plane.serials) == 2)
    time.sleep(1)
    assert "PEM" not in cluster.agent.cli("status").stdout and not plane.calls["EnrollNode"]
