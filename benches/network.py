"""egressd against haproxy and unbound. Each is reached in the same way, through the same kernel rules:

client ─ veth ─ bridge ─┤ gateway: redirect to the listener ├ … dials from the host ─ veth ─ nginx
"""

import contextlib
import functools
import json
import os
import re
import statistics
from collections.abc import Iterator

from lab import NAME, SERVER, Agent, Command, Lab, Row, in_turns, peer, run, serving, sh, succeeds, wait_for

GIB = 1 << 30
CURL = ("curl", "--noproxy", "*", "-sk", "-o", "/dev/null")
THREADS = min(len(os.sched_getaffinity(0)), 4)
ROUTER, NAMES = "10.231.0.1", 100
SIDES = ("ours", "theirs")
# nginx refuses /private without it.
TOKEN = "0123456789abcdef" * 4
# The load is one client's, so the allowance for one sandbox is raised.
SETTINGS = """
    network.max_dns_queries_per_second = 1000000
    network.max_connections = 65536
"""
# egressd chooses Reno towards a sandbox, so every other socket gets it too.
RENO = "sysctl -qw net.ipv4.tcp_congestion_control=reno"
PEERS_GATEWAY = f"""
    ip netns add gateway
    ip netns exec gateway {RENO}
    ip -n gateway link add br0 up type bridge
    ip -n gateway address add {ROUTER}/20 dev br0
    ip -n gateway link add upstream up type veth peer downstream netns outside
    ip -n gateway address add 203.0.113.1/24 dev upstream
    ip -n outside address add 203.0.113.2/24 dev downstream
    ip -n outside link set downstream up
    ip netns exec gateway sysctl -qw net.bridge.bridge-nf-call-iptables=0 || :
"""
FORWARDER = 'local-zone: test. nodefault\nforward-zone:\nname: "."\nforward-addr: 203.0.113.2'
HAPROXY = f"""
global
    nbthread {THREADS}
    maxconn 4096
defaults
    timeout client 1h
    timeout server 1h
    timeout connect 30s
"""
RELAYING = f"""
    option splice-request
    option splice-response
listen http
    mode http
    bind :15080 namespace gateway
    http-request deny unless {{ hdr(host) -i {NAME} }} {{ dst {SERVER} }}
    http-reuse never
    server original 0.0.0.0
listen tls
    mode tcp
    bind :15443 namespace gateway
    tcp-request inspect-delay 10s
    tcp-request content accept if {{ req.ssl_sni -i {NAME} }} {{ dst {SERVER} }}
    tcp-request content reject
    server original 0.0.0.0
"""
DECRYPTING = f"""
listen tls
    mode http
    bind :15443 namespace gateway ssl crt certificate
    http-request deny unless {{ ssl_fc_sni -i {NAME} }} {{ hdr(host) -i {NAME} }} {{ dst {SERVER} }}
    http-request set-header Authorization "Bearer {TOKEN}"
    http-reuse never
    server original {SERVER}:443 ssl verify required ca-file authority sni str({NAME})
"""


def inside(netns: str, *command: object) -> Command:
    return ["ip", "netns", "exec", netns, *map(str, command)]


def unbound(lab: Lab, netns: str, settings: str) -> contextlib.AbstractContextManager[object]:
    config = lab.home / f"unbound-{netns}.conf"
    config.write_text(f"""
        server:
        username: ""
        chroot: ""
        directory: ""
        pidfile: ""
        use-syslog: no
        num-threads: 1
        module-config: iterator
        interface: 0.0.0.0
        access-control: 0.0.0.0/0 allow
        so-rcvbuf: 4m
        {settings}
    """)
    return serving(inside(netns, *peer("unbound"), "-d", "-c", config), lab.home / "unbound.log")


@contextlib.contextmanager
def haproxy(lab: Lab, listeners: str) -> Iterator[None]:
    (lab.home / "haproxy.cfg").write_text(HAPROXY + listeners)
    with serving([*peer("haproxy"), "-C", lab.home, "-f", "haproxy.cfg"], lab.home / "haproxy.log"):
        wait_for(lambda: succeeds(inside("theirs", *CURL, "-f", f"https://{NAME}/small")))
        yield


def build_outside() -> None:
    """The node's uplink, which every group's agent has."""
    sh(f"""
        ip link set lo up
        mount -t tmpfs tmpfs /run
        ip netns add outside
        ip link add uplink up type veth peer eth0 netns outside
        ip address add 198.51.100.1/24 dev uplink
        ip -n outside address add {SERVER}/24 dev eth0
        ip -n outside link set eth0 up
        sysctl -qw net.ipv4.tcp_tw_reuse=1
    """)


@contextlib.contextmanager
def servers(lab: Lab) -> Iterator[None]:
    """A resolver, and nginx with the files of `www`."""
    home = lab.home
    sh(f"""
        cd {home}; mkdir -p www; truncate -s {GIB} www/large; echo small >www/small
        issue() {{ openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout $1.key -out "$@"; }}
        issue authority -subj /CN=authority
        issue certificate -subj /CN={NAME} -CA authority -CAkey authority.key \\
            -addext subjectAltName=DNS:{NAME} -addext basicConstraints=CA:FALSE
        echo '{SERVER} {NAME}' >hosts; mount --bind hosts /etc/hosts
    """)
    temporary = " ".join(
        f"{kind}_temp_path {home}/tmp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (home / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid {home}/nginx.pid; events {{}}
        http {{
            access_log off; sendfile on; keepalive_requests 1000000; {temporary}
            server {{
                listen 80 backlog=4096; listen 443 ssl; root {home}/www;
                ssl_certificate certificate; ssl_certificate_key certificate.key;
                location /private {{ if ($http_authorization != "Bearer {TOKEN}") {{ return 401; }} return 200 small; }}
            }}
        }}
    """)
    sh(f"{RENO}; ip netns exec outside {RENO}")
    with (
        serving(
            inside("outside", *peer("nginx"), "-e", "stderr", "-c", home / "nginx.conf"), home / "nginx.log"
        ),
        unbound(lab, "outside", f'local-zone: test. redirect\nlocal-data: "test. 600 A {SERVER}"'),
    ):
        wait_for(lambda: succeeds([*CURL, "-f", f"{NAME}/large"]))
        yield


def configure(netns: str, address: str) -> None:
    sh(f"""
        ip -n {netns} address add {address}/32 dev eth0
        ip -n {netns} link set eth0 up
        ip -n {netns} route add default via {ROUTER} dev eth0 onlink
        ip netns exec {netns} {RENO}
    """)


def take_over(agent: Agent, lab: Lab, netns: str, *policy: str) -> tuple[str, str]:
    """Moves a sandbox's link into a plain namespace, which then has its address and its policy."""
    home = agent.state / "sandboxes" / agent.cli("run", "-d", *policy, lab.image, "sleep", "3600")
    port = json.loads((home / "record.json").read_text())["port"]
    sh(f"ip netns add {netns}; nsenter --net={home}/netns ip link set eth0 netns {netns}")
    configure(netns, port["address"])
    return f"p{port['serial']:08x}", port["address"]


def imitate(agent: Agent, link: str, address: str) -> None:
    """Gives the peers a twin of the namespace `ours`, behind a copy of the gateway's rules."""
    mac = json.loads(sh("ip -n ours -j link show eth0"))[0]["address"]
    sh(PEERS_GATEWAY)
    sh(f"""
        ip netns add theirs
        ip -n gateway link add {link} up master br0 type veth peer eth0 address {mac} netns theirs
        nsenter --net={agent.state}/network/gateway nft list ruleset |
            sed 's/iifname "br0" meta mark {{/iifname "upstream" accept; &/' | ip netns exec gateway nft -f -
    """)
    configure("theirs", address)


def megabytes_a_second(netns: str, scheme: str) -> float:
    report = "%{http_code} %{size_download} %{speed_download}"
    code, size, speed = run(inside(netns, *CURL, "-w", report, f"{scheme}://{NAME}/large")).split()
    if (code, int(size)) != ("200", GIB):
        raise RuntimeError(f"the download from {netns} gave {size} bytes with status {code}")
    return float(speed) / 1e6


def load(netns: str, *request: str) -> tuple[float, float]:
    """How many requests a second, and their 99th percentile in milliseconds."""
    report = run(inside(netns, *peer("wrk"), "-t1", "-c16", "-d2s", "--latency", *request))
    found = re.search(r"99%\s+([\d.]+)(us|ms|s)\b.*Requests/sec:\s+([\d.]+)", report, re.DOTALL)
    if found is None or "errors" in report or "Non-2xx" in report:
        raise RuntimeError(f"wrk in {netns}:\n{report}")
    return float(found[3]), float(found[1]) * {"us": 0.001, "ms": 1, "s": 1000}[found[2]]


def answers(lab: Lab, netns: str) -> float:
    (lab.home / "queries").write_text("".join(f"n{n}.test A\n" for n in range(NAMES)))
    flags = ["-s", ROUTER, "-d", lab.home / "queries", "-l2", "-q64", "-t1"]
    report = run(inside(netns, *peer("dnsperf"), *flags))
    found = re.search(r"NOERROR \d+ \(100.00%\).*Queries per second:\s+([\d.]+)", report, re.DOTALL)
    if found is None:
        raise RuntimeError(f"dnsperf in {netns}:\n{report}")
    return float(found[1])


def download_in(agent: Agent, sandbox: str) -> float:
    script = f"time wget -qO /dev/null {NAME}/large 2>&1"
    found = re.match(r"real\s+0m ([\d.]+)s", agent.cli("exec", sandbox, "sh", "-c", script))
    if found is None:
        raise RuntimeError("the download failed")
    return GIB / 1e6 / float(found[1])


faster = functools.partial(Row, reach=1, more_is_better=True)


def bulk() -> Iterator[Row]:
    for scheme, name in [("http", "HTTP"), ("https", "TLS")]:
        found = in_turns(
            15, {side: functools.partial(megabytes_a_second, side, scheme) for side in (*SIDES, "direct")}
        )
        work = f"Bulk {name} through egressd, from a plain namespace"
        yield faster(work, found["ours"], "MB/s", peer="haproxy with splice", theirs=found["theirs"])
        yield Row("The same", found["ours"], "MB/s", None, "no proxy", found["direct"])


def new_connections() -> Iterator[Row]:
    slowest: dict[str, list[float]] = {side: [] for side in (*SIDES, "many")}

    def rate(side: str) -> float:
        a_second, p99 = load(side, "-H", "Connection: close", f"http://{NAME}/small")
        slowest[side].append(p99)
        return a_second

    found = in_turns(15, {side: functools.partial(rate, side) for side in slowest})
    work = "New connections, 16 at a time"
    yield faster(work, found["ours"], "a second", peer="haproxy", theirs=found["theirs"])
    ours, theirs = (statistics.median(slowest[side][1:]) for side in SIDES)
    yield Row("The same: p99", ours, "ms", 1, "haproxy", theirs)
    work = "A new connection under 256 rules"
    yield Row(work, 1e6 / found["many"], "µs", 1.1, "under 1 rule", 1e6 / found["ours"])


def injected_requests() -> Iterator[Row]:
    def rate(side: str) -> float:
        return load(side, f"https://{NAME}/private")[0]

    found = in_turns(9, {side: functools.partial(rate, side) for side in ("keyed", "theirs")})
    work, against = "Requests with an injected header, 16 at a time", "haproxy, decrypting and encrypting"
    yield Row(work, found["keyed"], "a second", 0.9, against, found["theirs"], more_is_better=True)


def cached_answers(lab: Lab) -> Iterator[Row]:
    found = in_turns(7, {side: functools.partial(answers, lab, side) for side in SIDES})
    work = f"Cached DNS answers, for {NAMES} names"
    yield faster(work, found["ours"], "a second", peer="unbound, one thread", theirs=found["theirs"])


def sandboxed_downloads(agent: Agent, lab: Lab) -> Iterator[Row]:
    policies = {"strict": ["--allow-domain", NAME], "none": []}
    sandboxes = {
        name: agent.cli("run", "-d", *flags, lab.image, "sleep", "3600") for name, flags in policies.items()
    }
    found = in_turns(5, {name: functools.partial(download_in, agent, one) for name, one in sandboxes.items()})
    work = "A download inside a sandbox, strict policy"
    yield Row(work, found["strict"], "MB/s", 0.9, "with no policy", found["none"], more_is_better=True)


def make_clients(agent: Agent, lab: Lab) -> None:
    imitate(agent, *take_over(agent, lab, "ours", "--allow-domain=*.test"))
    # Half of each kind, with the one that matches sorted last.
    others = [f"--allow-domain=a{n}.example.test" for n in range(127)]
    others += [f"--allow-cidr=192.0.2.{2 * n}/32,tcp,80" for n in range(128)]
    take_over(agent, lab, "many", *others, "--allow-domain", NAME)
    take_over(agent, lab, "direct")
    (lab.home / "token").write_text(TOKEN)
    take_over(agent, lab, "keyed", f"--inject-header={NAME}:Authorization=Bearer @{lab.home}/token")


def network(lab: Lab) -> Iterator[Row]:
    with servers(lab), lab.agent(f'{SETTINGS}network.extra_ca_file = "{lab.home}/authority"') as agent:
        make_clients(agent, lab)
        with haproxy(lab, RELAYING):
            yield from bulk()
            yield from new_connections()
        with haproxy(lab, DECRYPTING):
            yield from injected_requests()
        with unbound(lab, "gateway", FORWARDER):
            yield from cached_answers(lab)
        yield from sandboxed_downloads(agent, lab)
