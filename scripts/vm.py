#!/usr/bin/env python3
"""The test VM, under software emulation and with no network. As a program, it runs the demo there."""

import contextlib
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

REPO = Path(__file__).resolve().parent.parent
ASSETS = Path(os.environ.get("HOLDFAST_ASSETS") or REPO / "target/assets")
KERNEL_ARGUMENTS = (
    "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests tsc=reliable no_timer_check"
    # These two spare the emulator clearing each page twice, and translating a program anew at each address.
    " init_on_alloc=0 norandmaps"
)
# Copies that go byte by byte, and checks on memory access: cheap in hardware, and slow to emulate.
SLOW_FEATURES = "-erms,-fsrm,-smap,-smep,-pku,-pks,-mpx"
BOOT_SECONDS = 180
# On the host's clock, which runs several times as fast as that of a busy guest.
JOB_SECONDS = 600
# Graviton 2's CPU. On "max", each function call would compute a pointer's signature in software.
ARM64_CPU = "neoverse-n1"
# The guest's tests take the longest, so it goes before those that run beside it.
NICENESS = "-5"


def machine_of(binary: Path) -> str:
    with binary.open("rb") as file:
        return {62: "x86_64", 183: "aarch64"}[int.from_bytes(file.read(20)[18:], "little")]


class Vm:
    """A guest with holdfast and runsc installed. Files in `share` are in its /share."""

    def __init__(
        self,
        binary: Path,
        cpu: str = "max",
        kernel_arguments: Sequence[str] = (),
        may_reboot: bool = False,
        cpus: int = 1,
        guest: str = "vm",
        memory_mib: int = 2048,
        devices: Sequence[str] = (),
        runsc: Path | str | None = None,
        has_el2: bool = True,
    ) -> None:
        """The guest has the binary's architecture. `cpu` is for x86_64, and `has_el2` gives arm64 its KVM."""
        runsc = runsc or shutil.which("runsc", path=os.environ["PATH"] + ":/usr/local/bin")
        if runsc is None:
            raise FileNotFoundError("runsc is not installed; run `make deps`")
        self.share = Path(tempfile.mkdtemp(prefix="holdfast-vm."))
        self._names = (f"job{number}" for number in itertools.count())
        # A third of an unoptimised binary is symbols, and the guest is slow to copy and unpack them.
        self.binary = self.share / "holdfast"
        machine = machine_of(binary)
        subprocess.run([f"{machine}-linux-gnu-strip", "-o", self.binary, binary], check=True)
        shutil.copy(runsc, self.share / "runsc")
        sidecars = Path(runsc).resolve().with_name("gvisor-bin")
        if sidecars.is_dir():
            shutil.copytree(sidecars, self.share / sidecars.name)
        options = {
            # Emulation on several threads hangs now and then.
            "-accel": "tcg,thread=single",
            # The guest's clock counts 2 ns an instruction, and real time only while it is idle.
            # So a slow or busy host does not make the agent miss its deadlines.
            "-icount": "shift=1,sleep=on",
            # With five-level paging and no svm, QEMU reports an address width that breaks readlink.
            "-cpu": f"{cpu},-la57,{SLOW_FEATURES}",
            "-smp": str(cpus),
            "-m": str(memory_mib),
            "-nic": "none",
            "-display": "none",
            "-kernel": f"{ASSETS}/{guest}/vmlinuz",
            "-initrd": f"{ASSETS}/{guest}/initrd",
            "-append": " ".join([KERNEL_ARGUMENTS, "systemd.unit=jobs.service", *kernel_arguments]),
            "-drive": f"file={ASSETS}/{guest}/disk,format=raw,if=virtio,snapshot=on",
            "-virtfs": f"local,path={self.share},mount_tag=share,security_model=none",
        }
        # With that clock, a guest with several CPUs does not boot.
        if cpus > 1:
            del options["-icount"]
        serial_ports = ["-serial", f"file:{self.share}/console", "-serial", "stdio"]
        if machine == "aarch64":
            options["-machine"] = f"virt,gic-version=3,virtualization={'on' if has_el2 else 'off'}"
            options["-cpu"] = ARM64_CPU
            options["-append"] = options["-append"].replace("console=ttyS0", "console=ttyAMA0")
            # The board has one port. This card's second is ttyS1, as on a PC.
            serial_ports[2:] = ["-chardev", "stdio,id=jobs", "-device", "pci-serial-2x,chardev2=jobs"]
        self._qemu = subprocess.Popen(
            [
                *(["nice", "-n", NICENESS] if os.geteuid() == 0 else []),
                f"qemu-system-{machine}",
                "-nodefaults",
                *([] if may_reboot else ["-no-reboot"]),
                *itertools.chain(*options.items()),
                *serial_ports,
                *devices,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        # Where the kernel shares the CPU by session, only the session's niceness counts.
        with contextlib.suppress(OSError):
            Path(f"/proc/{self._qemu.pid}/autogroup").write_text(NICENESS)

    def __enter__(self) -> "Vm":
        try:
            self._wait_until((self.share / "ready").exists, BOOT_SECONDS)
            self.run("cd /share; cp -r holdfast runsc $(ls -d gvisor-bin) /usr/local/bin/").check_returncode()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._qemu.kill()
        self._qemu.communicate()
        shutil.rmtree(self.share)

    def _wait_until(self, done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not done():
            if self._qemu.poll() is not None or time.monotonic() > deadline:
                console = self._text("console")[-2000:]
                raise TimeoutError(f"the VM ended or did not answer in {seconds} s; its console:\n{console}")
            time.sleep(0.05)

    def _text(self, name: str) -> str:
        path = self.share / name
        return path.read_text(errors="replace") if path.exists() else ""

    def start(self, script: str) -> str:
        """Starts a bash script as root, and returns the job's name."""
        name = next(self._names)
        (self.share / f"{name}.sh").write_text(script)
        assert self._qemu.stdin is not None
        self._qemu.stdin.write(f"{name}\n".encode())
        self._qemu.stdin.flush()
        return name

    def output(self, job: str) -> str:
        return self._text(f"{job}.out")

    def has_ended(self, job: str) -> bool:
        return self._text(f"{job}.code").endswith("\n") or self._qemu.poll() is not None

    def finish(self, job: str, seconds: float = JOB_SECONDS) -> "subprocess.CompletedProcess[str]":
        self._wait_until(lambda: self._text(f"{job}.code").endswith("\n"), seconds)
        code = int(self._text(f"{job}.code"))
        return subprocess.CompletedProcess(
            self._text(f"{job}.sh"), code, self.output(job), self._text(f"{job}.err")
        )

    def run(self, script: str, seconds: float = JOB_SECONDS) -> "subprocess.CompletedProcess[str]":
        return self.finish(self.start(script), seconds)

    def reset(self) -> None:
        """As a power cut would, for a guest that may reboot."""
        (self.share / "ready").unlink()
        self.start("echo b >/proc/sysrq-trigger")
        self._wait_until((self.share / "ready").exists, BOOT_SECONDS)

    def start_demo(self) -> str:
        shutil.copy(REPO / "scripts/demo", self.share)
        return self.start("echo $$ >/run/demo.pid; exec bash /share/demo /usr/local/bin/holdfast 2>&1")

    def stop_demo(self, job: str) -> "subprocess.CompletedProcess[str]":
        self.run("kill $(cat /run/demo.pid)")
        return self.finish(job)


def demonstrate(vm: Vm) -> int:
    job, shown = vm.start_demo(), ""
    try:
        while not vm.has_ended(job):
            time.sleep(0.2)
            # The demo's closing hints are for a shell on its own machine.
            text, _, hints = vm.output(job).partition(" Meanwhile, try:")
            text += "\n" if hints else ""
            print(text[len(shown) :], end="", flush=True)
            shown = text
    except KeyboardInterrupt:
        print("\nStopping the agent and the VM.")
        return vm.stop_demo(job).returncode
    return 1


def main() -> int:
    print("Booting the test VM. It is emulated, so the first output can take two minutes.", flush=True)
    try:
        with Vm(Path(sys.argv[1])) as vm:
            return demonstrate(vm)
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
