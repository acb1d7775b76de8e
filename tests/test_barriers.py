"""An older runsc is refused one `membarrier` command, which would slow each boot."""

import platform
import shlex
import sys

import pytest

from support.agent import IS_DEBIANS_RUNSC, runsc_wrapper

pytestmark = pytest.mark.on_debians_runsc
REGISTER, BARRIER = 16, 8
NUMBER = {"x86_64": 324, "aarch64": 283}[platform.machine()]


def calling(*commands):
    """Python that prints what each command returns."""
    code = f"import ctypes; print(*(ctypes.CDLL(None).syscall({NUMBER}, one, 0, 0) for one in {commands}))"
    return f"-c {shlex.quote(code)}"


def test_a_workload_has_its_barriers_and_hears_nothing_of_it(agent, debian):
    done = agent.run(debian, f"python3 {calling(BARRIER, REGISTER, BARRIER)}")
    assert (done.returncode, done.stdout, done.stderr) == (0, "-1 0 0\n", "")


@pytest.mark.parametrize(("name", "answer"), [("systrap", "-1" if IS_DEBIANS_RUNSC else "0"), ("kvm", "0")])
def test_only_a_build_that_registers_for_nothing_is_refused_and_a_failed_boot_says_only_why(
    new_agent, tmp_path, name, answer
):
    ask = f"echo registering gave $({sys.executable} {calling(REGISTER)}) >&2"
    wrapper = runsc_wrapper(tmp_path / "runsc", f"[[ $* == *--bundle* ]] && {ask} && set -- --version")
    agent = new_agent(f'runsc = "{wrapper}"\nrunsc_platform = "{name}"').start()
    seen = agent.capability("RUNSC_EPHEMERAL_ENFORCEMENT_SELF_TEST")["seen"]
    assert f"registering gave {answer}" in seen and "membarrier" not in seen
