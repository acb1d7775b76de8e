"""Controlled DNS, asked with dnspython from a sandbox. The name server's own record says what went upstream."""

import contextlib
import time
from pathlib import Path

import pytest

from support import sandboxed
from support.names import NameServer
from support.outside import MOCK, RESOLVER, SPARE, WEB
from support.system import wait_for

ALLOW = ["--allow-domain", "api.test", "--allow-domain", "*.api.test"]
TYPES = [
    "A",
    "AAAA",
    "TXT",
    "MX",
    "SRV",
    "NS",
    "SOA",
    "CNAME",
    "PTR",
    "ANY",
    "HTTPS",
    "NULL",
    "DS",
    "AXFR",
    "TYPE65280",
]


def ask(*questions):
    """Each is a name and a type, and may have options for the query, a server, and "tcp"."""
    import socket
    import time

    import dns.flags
    import dns.message
    import dns.query
    import dns.rcode
    import dns.resolver

    replies = []
    for name, kind, *rest in questions:
        options, began = dict(*rest), time.monotonic()
        server, tcp = options.pop("server", dns.resolver.Resolver().nameservers[0]), options.pop("tcp", False)
        version, query = options.pop("version", 0), dns.message.make_query(name, kind, **options)
        query.ednsflags |= version << 16
        if tcp:
            reply, size = dns.query.tcp(query, server, 10), None
        else:
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
                udp.settimeout(10)
                udp.connect((server, 53))
                udp.send(query.to_wire())
                wire = udp.recv(65536)
            reply, size = dns.message.from_wire(wire), len(wire)
        assert query.is_response(reply) and [one.name.labels for one in reply.question] == [
            query.question[0].name.labels
        ]
        replies.append(
            {
                "code": dns.rcode.to_text(reply.rcode()),
                "answers": [record.to_text() for records in reply.answer for record in records],
                "truncated": bool(reply.flags & dns.flags.TC),
                "size": size,
                "seconds": time.monotonic() - began,
                "text": reply.to_text(),
            }
        )
    return replies


@pytest.fixture
def lookups(agent, clients, outside):
    def run(*questions, flags=ALLOW, agent=agent):
        outside.dns.asked.clear()
        return sandboxed.call(agent, clients, flags, ask, *questions)

    return run


def test_no_denied_name_goes_upstream_whatever_its_type_transport_or_server(lookups, outside):
    ways = [{}, {"tcp": True}, {"server": RESOLVER}, {"server": MOCK, "tcp": True}]
    names = [
        "other.test",
        "api.test.other.test",
        "other\\.api.test",
        "test",
        ".",
        "10.100.51.198.in-addr.arpa",
    ]
    denied = [
        (name, kind, way) for name in names for kind in TYPES for way in ways if (kind, way) != ("AXFR", {})
    ]
    outside.arrivals()
    *replies, allowed = lookups(
        *denied, ("aPi.TeSt", "A", {"server": MOCK}), flags=[*ALLOW, "--allow-cidr", "0.0.0.0/0,udp,53"]
    )
    assert {reply["code"] for reply in replies} == {"NXDOMAIN"} and allowed["answers"] == [WEB]
    assert outside.dns.asked == [("api.test", "A", "udp")]
    assert [(packet.destination, packet.port) for packet in outside.arrivals()] == [(RESOLVER, 53)]


def test_each_repeat_of_a_query_has_its_own_id_and_is_logged_and_no_neighbour_shares_it(agent, lookups):
    assert [reply["answers"] for reply in lookups(*[("api.test", "A")] * 50)] == [[WEB]] * 50
    assert sum(entry["count"] for entry in agent.egress_log(agent.latest())) == 50
    assert lookups(("api.test", "A"), flags=["--allow-domain", "other.test"])[0]["code"] == "NXDOMAIN"


def test_a_denial_carries_its_reason_and_other_types_of_an_allowed_name_work(lookups, outside):
    outside.dns.zone["x.api.test"] += ['60 TXT "text"', "60 MX 1 mail.test.", "60 HTTPS 1 . alpn=h3"]
    denied, text, mail, https = lookups(
        ("other.test", "A", {"use_edns": 0}), *(("x.api.test", kind) for kind in ("TXT", "MX", "HTTPS"))
    )
    assert "no domain rule allows this name" in denied["text"]
    assert (text["answers"], mail["answers"]) == (['"text"'], ["1 mail.test."])
    assert (https["code"], https["answers"]) == ("NOERROR", [])
    assert lookups(("x.api.test", "HTTPS"), flags=[])[0]["answers"] == ['1 . alpn="h3"']


def test_an_alias_is_judged_by_the_name_that_was_asked_for(agent, lookups, outside):
    flags = ["--allow-domain", "alias.test", "--allow-domain", "api.test"]
    chain, cdn, nickname = lookups(
        ("alias.test", "A"), ("edge.cdn.test", "A"), ("nickname.test", "A"), flags=flags
    )
    assert chain["answers"] == ["middle.cdn.test.", "edge.cdn.test.", WEB]
    assert (cdn["code"], nickname["code"], len(outside.dns.asked)) == ("NXDOMAIN", "NXDOMAIN", 1)
    assert [entry["name"] for entry in agent.egress_log(agent.latest(), "--denied")] == [
        "edge.cdn.test",
        "nickname.test",
    ]


def test_dns_deny_matches_international_names_and_any_link_of_a_chain(lookups, outside):
    flags = ["--deny-dns", "Bücher.test", "--deny-dns", "middle.cdn.test"]
    questions = [
        (name, "A", way)
        for name in ("xn--bcher-kva.test", "alias.test", "edge.cdn.test")
        for way in ({}, {"tcp": True})
    ]
    assert [reply["code"] for reply in lookups(*questions, flags=flags)] == ["REFUSED"] * 4 + ["NOERROR"] * 2
    assert not any("xn--" in name for name, *_ in outside.dns.asked)


@pytest.mark.parametrize("count", [60, 300])
def test_large_answers_fit_or_say_that_they_are_truncated(lookups, outside, count):
    outside.dns.zone["many.api.test"] = ["0 CNAME many.cdn.test."]
    outside.dns.zone["many.cdn.test"] = [f"0 A 203.0.{113 + n // 250}.{n % 250}" for n in range(count)]
    ways = [{}, {"use_edns": 0, "payload": 1232}, {"tcp": True}]
    plain, extended, tcp = lookups(*(("many.api.test", "A", way) for way in ways))
    assert plain["truncated"] and plain["size"] <= 512 and len(plain["answers"]) > 20
    assert extended["size"] <= 1232 and extended["truncated"] == (len(extended["answers"]) <= count) == (
        count > 60
    )
    assert not tcp["truncated"] and len(tcp["answers"]) == count + 1
    assert (("many.api.test", "A", "tcp") in outside.dns.asked) == (count > 60)


def test_edns_versions_and_a_server_that_has_none(lookups, outside):
    assert lookups(("api.test", "A", {"use_edns": 0, "version": 1}))[0]["code"] == "BADVERS"
    outside.dns.knows_edns = False
    try:
        assert lookups(("api.test", "A", {"use_edns": 0}))[0]["answers"] == [WEB]
    finally:
        outside.dns.knows_edns = True


def test_each_sandbox_has_its_own_cache_of_answers_and_of_missing_names(lookups, outside):
    outside.dns.zone["fleeting.api.test"] = [f"0 A {WEB}"]
    for _ in range(2):
        replies = lookups(
            *[(name, "A") for name in ("api.test", "missing.api.test", "fleeting.api.test")] * 3
        )
        assert [reply["code"] for reply in replies] == ["NOERROR", "NXDOMAIN", "NOERROR"] * 3
        assert [name for name, *_ in outside.dns.asked] == [
            "api.test",
            "missing.api.test",
            *["fleeting.api.test"] * 3,
        ]


def test_several_upstreams_fail_over(new_agent, lookups, outside):
    agent = new_agent(f'network.upstream_dns = ["{MOCK}", "{SPARE}", "{RESOLVER}"]').start()
    with contextlib.closing(
        outside.inside(lambda: NameServer(SPARE, {"api.test": [f"60 A {SPARE}"]}))
    ) as second:
        assert lookups(("api.test", "A"), agent=agent)[0]["answers"] == [SPARE]
        for second.failure, longest in [("SERVFAIL", 0.9), ("REFUSED", 0.9), ("silent", 2)]:
            first, later = lookups(("api.test", "A"), ("x.api.test", "A"), agent=agent)
            assert first["answers"] == later["answers"] == [WEB]
            assert first["seconds"] < longest and later["seconds"] < 0.9
        outside.dns.failure = "silent"
        try:
            [reply] = lookups(("api.test", "A"), agent=agent)
        finally:
            outside.dns.failure = None
        assert reply["code"] == "SERVFAIL" and reply["seconds"] < 5


def test_a_resolver_on_loopback_and_a_changed_resolv_conf(agent, busybox):
    resolv_conf = Path("/etc/resolv.conf")
    loop = "for i in $(seq 300); do nslookup -type=a api.test; sleep 0.2; done"
    sandbox, before = agent.detach(busybox, loop, *ALLOW), resolv_conf.read_text()
    agent.wait_for_output(sandbox, WEB)
    with contextlib.closing(NameServer("127.0.0.53", {"api.test": [f"60 A {SPARE}"]})):
        try:
            resolv_conf.write_text(
                "# a stub\nsearch corp.test\nnameserver 127.0.0.53\noptions edns0 trust-ad\n"
            )
            changed = time.monotonic()
            agent.wait_for_output(sandbox, SPARE)
            assert time.monotonic() - changed < 10
        finally:
            resolv_conf.write_text(before)
        wait_for(lambda: WEB in agent.cli("logs", sandbox).stdout.rpartition(SPARE)[2])
    agent.cli("stop", "-t", "0", sandbox)
