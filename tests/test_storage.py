"""The ephemeral-storage limit, from a Debian sandbox."""

import errno
import json

import pytest

LIMIT = 64 << 20
FILL = """
import json, os, sys
written, file = 0, os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT)
try:
    while written < 200 << 20:
        written += os.write(file, b"x" * 65536)
except OSError as error:
    print(json.dumps([error.errno, written]))
"""
CREATE = """
import json, os
os.mkdir("/tmp/many")
try:
    for count in range(1_000_000):
        open(f"/tmp/many/{count}", "w").close()
except OSError as error:
    print(json.dumps([error.errno, count]))
"""


def limited(agent, debian, *command):
    done = agent.cli("run", "--ephemeral-storage", "64Mi", "--deny-all", debian, "--", *command)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("directory", ["/root", "/tmp", "/var/tmp"])
def test_writes_meet_enospc_near_the_limit(agent, debian, directory):
    [(error, written)] = limited(agent, debian, "python3", "-c", FILL, f"{directory}/fill")
    assert error == errno.ENOSPC and 0.85 * LIMIT <= written <= LIMIT


def test_the_directories_share_one_limit_and_deleting_gives_room_back(agent, debian):
    script = 'python3 -c "$0" /root/a; python3 -c "$0" /tmp/b; rm /root/a /tmp/b; python3 -c "$0" /var/tmp/c'
    first, second, third = (written for _, written in limited(agent, debian, "sh", "-c", script, FILL))
    assert 0.85 * LIMIT <= first <= first + second <= LIMIT and third >= 0.85 * LIMIT


def test_a_million_empty_files_do_not_get_around_it(agent, debian):
    [(error, count)] = limited(agent, debian, "python3", "-c", CREATE)
    assert error == errno.ENOSPC and 5000 < count <= LIMIT // 4096


def test_copy_ups_count(agent, debian):
    done = agent.run(
        debian, "touch /etc/passwd && echo small && touch /usr/bin/python3", "--ephemeral-storage", "4Mi"
    )
    assert done.stdout == "small\n" and "No space left on device" in done.stderr


def test_dev_shm_has_its_own_cap(agent, debian):
    script = 'python3 -c "$0" /dev/shm/a; python3 -c "$0" /root/b'
    shm, (_, root) = limited(agent, debian, "sh", "-c", script, FILL)
    assert shm == [errno.ENOSPC, 64 << 20] and root >= 0.85 * LIMIT


def test_a_read_only_root_takes_nothing_and_its_tmp_is_capped(agent, debian):
    done = agent.cli(
        "run", "--read-only", debian, "--", "sh", "-c", 'touch /root/x; python3 -c "$0" /tmp/a', FILL
    )
    assert "Read-only file system" in done.stderr and json.loads(done.stdout) == [errno.ENOSPC, 64 << 20]


def test_the_storage_is_set_aside_and_each_sandbox_has_its_own(agent, debian):
    first = agent.detach(debian, "touch /mine; echo made; sleep 600", "--ephemeral-storage", "64Mi")
    agent.wait_for_output(first, "made")
    assert (agent.state_dir / "sandboxes" / first / "writable.ext4").stat().st_blocks * 512 >= LIMIT
    assert agent.run(debian, "test -e /mine").returncode == 1
