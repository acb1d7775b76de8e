"""Bad input gets one message that names the place and the cause, and changes nothing."""

import pytest

from support.agent import holdfast


def only_message(done, code):
    assert (done.returncode, done.stdout) == (code, "")
    [line] = done.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b'node_id = "n1"\nstat_dir = "/x"', ':2: unknown key "stat_dir"; did you mean "state_dir"?'),
        (
            b"[network]\nsandbox_cdir = 1",
            ':2: unknown key "network.sandbox_cdir"; did you mean "network.sandbox_cidr"?',
        ),
        (
            b'[network]\nupstream_dns = ["dns.test"]',
            ':2: network.upstream_dns[0]: "dns.test" must be an address',
        ),
        (b'[capacity]\n\nmemory_reserve = "lots"', ':3: capacity.memory_reserve: "lots" is not a size'),
        (
            b'[control_plane]\nendpoint = "http://example.com:1"',
            ":2: control_plane.endpoint: http:// is allowed to loopback only",
        ),
        (b'[extensions]\n"axern.io/x" = "1"', ":2: extensions.axern.io/x: "),
        (b"node_id = n1", ":1: not valid TOML"),
        (b"\x00\xff\xfe", ": line 1 is not valid UTF-8"),
        (b"#" * (1 << 20) + b"\n", ": the file is larger than the limit of 1 MiB"),
    ],
    ids=range(9),
)
@pytest.mark.parametrize("command", ["serve", "probe"])
def test_a_bad_configuration(tmp_path, command, content, expected):
    config = tmp_path / "config.toml"
    config.write_bytes(content)
    env = {"HOLDFAST_STATE_DIR": f"{tmp_path}/state", "HOLDFAST_SOCKET": f"{tmp_path}/sock"}
    assert only_message(holdfast(command, "--config", config, env=env), 1).startswith(
        f"holdfast: {config}{expected}"
    )
    assert list(tmp_path.iterdir()) == [config]


def test_a_bad_variable_and_unusable_files(tmp_path):
    def serve(*arguments, **variables):
        env = {"HOLDFAST_STATE_DIR": f"{tmp_path}/state", "HOLDFAST_SOCKET": f"{tmp_path}/sock"} | variables
        return only_message(holdfast("serve", *arguments, env=env), 1)

    files = {f"HOLDFAST_CONTROL_PLANE_{name}_FILE": "/etc/passwd" for name in ("CA", "CERT", "KEY")}
    assert 'HOLDFAST_NETWORK_SANDBOX_CIDR: "wide" must be' in serve(HOLDFAST_NETWORK_SANDBOX_CIDR="wide")
    assert "/absent.toml: cannot read it" in serve("--config", "/absent.toml")
    assert "ca_file: /etc/passwd holds no PEM" in serve(
        HOLDFAST_CONTROL_PLANE_ENDPOINT="https://control.test", **files
    )
    assert "is not a socket" in serve(HOLDFAST_SOCKET="/etc/passwd")
    assert not any(tmp_path.iterdir())


def test_someone_elses_directory_is_not_taken_for_state(tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "scratch/thesis").write_text("precious")
    done = holdfast("serve", env={"HOLDFAST_STATE_DIR": str(tmp_path), "HOLDFAST_SOCKET": f"{tmp_path}/sock"})
    assert "was not made by holdfast" in only_message(done, 1)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["scratch", "thesis"]


def test_an_untidy_configuration_is_read_as_meant(new_agent):
    agent = new_agent()
    text = f'\ufeffnode_id = " Node-7 "\r\nstate_dir = " {agent.state_dir} "\r\n[capacity]\r\nstorage_reserve = "1 GB"\r\n'
    agent.config.write_bytes(text.encode())
    status = agent.start().status()
    total, allocatable = (
        status["capacity"][part]["ephemeralStorageBytes"] for part in ("total", "allocatable")
    )
    assert (status["nodeId"], total - allocatable) == ("node-7", 10**9)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--memory", "lots"], '--memory: "lots" is not a size'),
        (["--memory", "-1Gi"], "cannot be negative"),
        (["--memory", "0"], "--memory: a limit cannot be zero"),
        (["--memory", "256"], "the memory limit of 256 B is below the smallest, 64 MiB"),
        (["--cpu", "1,5"], "a comma is ambiguous"),
        (["--read-only", "--ephemeral-storage", "1Gi"], "a read-only root has no ephemeral storage"),
        (["--allow-domain", "https://api.test"], '--allow-domain: "https://api.test" is not a domain rule'),
        (["--allow-cidr", "192.0.2.0/24"], "--allow-cidr: "),
        (["--allow-cidr", "127.0.0.1,tcp,80"], "which no policy can open"),
        (["--deny-all", "--allow-domain", "api.test"], "--allow-domain and --deny-all cannot be combined"),
        ([f"--allow-domain=n{number}.test" for number in range(257)], "257 rules, and the limit is 256"),
        (["--require", "gpu"], "--require: "),
        (["--policy", "/dev/null"], "/dev/null: the file holds no policy"),
        (["--policy", "/dev/zero"], "larger than the limit of 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_flags(agent, busybox, flags, expected):
    assert expected in only_message(agent.run(busybox, "echo ran", *flags), 125)
    assert agent.ps("--all") == [] and not any((agent.state_dir / "images").iterdir())


def test_a_bad_policy_file(agent, busybox, tmp_path):
    (tmp_path / "p.toml").write_text('[strict]\nallowed_domains = [\n  "api.test",\n  "a b",\n]\n')
    message = only_message(agent.run(busybox, "echo ran", "--policy", tmp_path / "p.toml"), 125)
    assert message.startswith(
        f'holdfast: {tmp_path}/p.toml:4: strict.allowed_domains[1]: "a b" is not a domain rule'
    )


def test_quantities_as_people_type_them(new_agent, busybox):
    agent = new_agent().start()
    for text, size in [
        ("256Mi", 1 << 28),
        ("256MiB", 1 << 28),
        ("256M", 256 * 10**6),
        ("0.5Gi", 1 << 29),
        ("1 gb", 10**9),
    ]:
        sandbox = agent.detach(busybox, "sleep 600", "--ephemeral-storage", text)
        assert agent.status()["capacity"]["committed"]["ephemeralStorageBytes"] == size
        agent.cli("stop", sandbox)
