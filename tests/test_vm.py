"""cgroup v2, systemd and KVM, in emulated guests that have no network."""

import json
import shlex
import shutil

import pytest

from support import images
from support.agent import BINARY, capabilities
from support.cluster import LIFECYCLE, creation
from support.contract import assert_valid_status
from support.guest import BUSYBOX, GROUPS, await_late_self_tests, await_proven, call, output
from support.images import apart, entry, hardlink, oci_image
from support.system import sh, wait_for
from vm import ASSETS, REPO, Vm

MEMORY, STRICT = "RUNSC_MEMORY_HARD_LIMIT", "STRICT_EGRESS_ENFORCEMENT"
NESTED = "holdfast.example/nested-virtualization=true"
CHECKPOINT = "holdfast.example/checkpoint=true"
INSPECTION = "holdfast.example/request-inspection=true"
DEBIAN = "oci:/share/debian"
# By their arguments, since the kernel's names for them differ between builds.
GVISOR = "pgrep -f '^runsc'"
TOUCH = "print(len(b'x' * ({} << 20)) >> 20)"


def found_by(vm, command):
    done = vm.run(command)
    assert done.stdout, done.stderr
    assert_valid_status(json.loads(done.stdout))
    return capabilities(json.loads(done.stdout))


def restart(vm, preparation):
    output(vm, f"{preparation}; systemctl restart holdfast")
    await_late_self_tests(vm)


def start_service(vm, busybox_layer):
    images.oci_image(vm.share / "busybox", [busybox_layer])
    sh(f"make -C {REPO} install BINARY={BINARY} DESTDIR={vm.share}/staged")
    output(vm, "cp -r /share/staged/usr/local/lib /usr/local/; systemctl daemon-reload")
    set_snapshots(vm, False)


def set_snapshots(vm, enabled):
    """Their self-tests run after the node is ready, and other tests look for processes of runsc."""
    restart(vm, f"systemctl set-environment HOLDFAST_SNAPSHOTS_ENABLED={enabled}")


@pytest.fixture
def with_snapshots(node):
    set_snapshots(node, True)
    yield
    set_snapshots(node, False)


@pytest.fixture(scope="class")
def node(busybox_layer):
    """A guest with swap, whose agent runs from the shipped units."""
    with Vm(BINARY) as vm:
        output(vm, "fallocate -l 1G /swap; chmod 600 /swap; mkswap -q /swap; swapon /swap")
        start_service(vm, busybox_layer)
        yield vm


class TestWithCgroupV2:
    def test_everything_is_proven(self, node):
        # This one is tested after the node is ready.
        await_proven(node, [INSPECTION], 120)
        found = found_by(node, "holdfast status --json")
        assert [name for name, one in found.items() if one["state"] != "AVAILABLE"] == ["NETWORK_BPFNET"], (
            found
        )
        assert found[NESTED]["seen"] == "a vCPU ran guest instructions"
        assert node.run("holdfast status").returncode == 0

    @pytest.mark.slow
    def test_memory_within_the_limit_works_and_400_mib_under_128_is_killed(self, node):
        images.oci_image(node.share / "debian", [images.debian_layer()])
        run = f"holdfast run --memory 128Mi {DEBIAN} --"
        assert output(node, f'{run} python3 -c "{TOUCH.format(40)}"') == "40\n"
        in_a_child = shlex.quote(f'python3 -c "{TOUCH.format(400)}"; echo survived')
        for command in (f'python3 -c "{TOUCH.format(400)}"', f"sh -c {in_a_child}"):
            done = node.run(f"{run} {command}")
            assert (done.returncode, done.stdout) == (137, "") and "MEMORY_LIMIT_EXCEEDED" in done.stderr
            latest = json.loads(output(node, "holdfast ps --all --json"))[0]
            assert (latest["exitCode"], latest["diagnostic"]) == (137, "MEMORY_LIMIT_EXCEEDED")

    def test_a_copy_is_held_to_its_own_memory_limit(self, node, with_snapshots):
        script = "trap 'dd if=/dev/zero of=/dev/null bs=150M count=1; exit' TERM; while :; do sleep 1; done"
        source = output(
            node, f"holdfast run -d --deny-all --memory 96Mi {BUSYBOX} sh -c {shlex.quote(script)}"
        ).strip()
        output(node, f"holdfast checkpoint --stop {source} small")
        for flags, ending in [
            ("", (137, "MEMORY_LIMIT_EXCEEDED")),
            ("--memory 256Mi", (0, "STOPPED_BY_OPERATOR")),
        ]:
            copy = output(node, f"holdfast stop -t 120 $(holdfast fork {flags} snapshot:small)").strip()
            [found] = json.loads(output(node, f"holdfast inspect {copy}"))
            assert (found["exitCode"], found["reason"]) == ending
        output(node, "holdfast snapshots rm small")
        assert "memory limits" in found_by(node, "holdfast status --json")[CHECKPOINT]["seen"]

    @pytest.mark.slow
    def test_a_server_near_its_memory_limit_is_forked_and_a_copy_with_less_is_killed(
        self, node, with_snapshots
    ):
        images.oci_image(node.share / "debian", [images.debian_layer()])
        server = (
            "import os, time; held = os.urandom(1 << 20) * 200; print('ready', flush=True); time.sleep(9999)"
        )
        source = output(
            node, f'holdfast run -d --deny-all --memory 280Mi {DEBIAN} python3 -c "{server}"'
        ).strip()
        output(node, f"timeout 300 sh -c 'until holdfast logs {source} | grep -q ready; do sleep 1; done'")
        copy = output(node, f"holdfast fork {source}").strip()
        output(node, f"holdfast exec {source} true; holdfast exec {copy} true")
        done = node.run(f'holdfast exec {copy} python3 -c "{TOUCH.format(150)}"')
        assert done.returncode == 137 and "MEMORY_LIMIT_EXCEEDED" in done.stderr
        done = node.run(f"set -e; small=$(holdfast fork --memory 128Mi {source}); holdfast wait $small")
        assert done.stdout == "137\n" or "memory limit" in done.stderr, done.stdout + done.stderr
        output(node, f"holdfast rm -f {source}")

    def test_a_further_command_counts_against_the_memory_limit(self, node):
        sandbox = output(node, f"holdfast run -d --memory 128Mi {BUSYBOX} sleep 600").strip()
        use = f"holdfast exec {sandbox} dd if=/dev/zero of=/dev/null count=1"
        assert node.run(f"{use} bs=20M").returncode == 0
        done = node.run(f"{use} bs=400M")
        assert done.returncode == 137 and "MEMORY_LIMIT_EXCEEDED" in done.stderr

    @pytest.mark.slow
    def test_a_lease_is_neither_cut_nor_stretched_by_the_clock(self, node):
        def uptime():
            return float(output(node, "cat /proc/uptime").split()[0])

        output(node, f"holdfast run {BUSYBOX} true")
        began = uptime()
        call(
            node,
            f"{LIFECYCLE}/CreateAllocation",
            creation("leased", "sleep 600", ttl=45, node_id="vm", image=BUSYBOX),
        )
        output(node, "timeout 40 sh -c 'until holdfast ps | grep ACTIVE.*leased; do sleep 1; done'")
        output(node, "date -s '+1 hour'; sleep 2; holdfast ps | grep leased; date -s '-2 hours'")
        output(node, "for _ in $(seq 90); do holdfast ps | grep -q leased || break; sleep 1; done")
        took, ended = (
            uptime() - began,
            json.loads(output(node, "date -s '+1 hour' >&2; holdfast ps --all --json"))[0],
        )
        assert 45 <= took < 90 and ended["diagnostic"] == "EXECUTION_LEASE_EXPIRED"

    def test_programs_are_shown_the_limits(self, node):
        script = "free -m | grep Mem:; cd /sys/fs/cgroup; cat memory.max cpu.max pids.max"
        found = output(
            node, f"holdfast run --memory 256Mi --cpus 0.8 --pids-limit 99 {BUSYBOX} sh -c '{script}'"
        ).split()
        assert [found[1], *found[-4:]] == ["256", str(256 << 20), "80000", "100000", "99"]

    def test_stats_agree_with_the_kernels_counters(self, node):
        work = "dd if=/dev/zero of=/dev/shm/held bs=1M count=30; dd if=/dev/zero of=/file bs=1M count=9; nslookup a.test"
        sandbox = output(
            node, f"holdfast run -d --memory 128Mi --allow-domain b.test {BUSYBOX} sleep 600"
        ).strip()
        node.run(f"holdfast exec {sandbox} sh -c '{work}; sync'")
        home = f"/var/lib/holdfast/sandboxes/{sandbox}"
        shown, *counters = output(
            node,
            f"""holdfast stats --no-stream --json {sandbox}; cd {GROUPS}/{sandbox}
            sed -n 's/^usage_usec //p' cpu.stat; cat memory.current memory.peak
            df -B1 --output=used,iused {home}/writable | tail -1 | xargs -n1
            nsenter --net={home}/netns ip -s link show eth0 | sed -n '/[RT]X:/{{n;p}}' | while read -r n _; do echo $n; done""",
        ).splitlines()
        names = [
            "cpuSeconds",
            "memoryBytes",
            "peakMemoryBytes",
            "storageBytes",
            "files",
            "receivedBytes",
            "sentBytes",
        ]
        kernels = dict(zip(names, map(int, counters), strict=True))
        kernels["cpuSeconds"] /= 1e6
        [stats] = json.loads(shown)
        print(stats, kernels)
        assert {name: stats[name] for name in names} == pytest.approx(kernels, rel=0.1) and min(
            kernels.values()
        ) > 0
        [ended] = json.loads(output(node, f"holdfast kill {sandbox} >&2; holdfast inspect {sandbox}"))
        assert all(ended["usage"][name] >= stats[name] for name in ("cpuSeconds", "peakMemoryBytes"))

    def test_an_exit_code_of_137_is_not_taken_for_the_memory_limit(self, node):
        done = node.run(f"holdfast run --memory 64Mi {BUSYBOX} sh -c 'kill -9 $$'")
        assert (done.returncode, done.stderr) == (137, "")

    def test_sandboxes_without_a_limit_cannot_take_the_node_down(self, node):
        allocatable = json.loads(output(node, "holdfast status --json"))["capacity"]["allocatable"][
            "memoryBytes"
        ]
        assert int(output(node, f"cat {GROUPS}/memory.max")) == allocatable
        neighbour = output(node, f"holdfast run -d {BUSYBOX} sleep 600").strip()
        done = node.run(f"holdfast run {BUSYBOX} dd if=/dev/zero of=/dev/null bs=1900M count=1")
        assert done.returncode == 137 and "sandboxes together ran out of memory" in done.stderr
        assert [one["id"] for one in json.loads(output(node, "holdfast ps --json"))] == [neighbour]
        output(node, f"holdfast stop -t 0 {neighbour}")

    def test_the_cpu_limit_throttles(self, node):
        sandbox = output(node, f"holdfast run -d --cpu 250m {BUSYBOX} sh -c 'while :; do :; done'").strip()
        counters = f"sed -En 's/^(usage_usec|nr_throttled) //p' {GROUPS}/{sandbox}/cpu.stat"
        sample, shares = f"{counters}; cut -d' ' -f1 /proc/uptime", []

        def runs_and_is_throttled():
            values = list(map(float, output(node, f"{sample}; sleep 4; {sample}").split()))
            used, throttled, seconds = (values[n + 3] - values[n] for n in range(3))
            shares.append(used / 1e6 / seconds)
            return shares[-1] > 0.1 and throttled

        # While a self-test has the guest's one CPU, the sandbox gets less than its limit.
        wait_for(runs_and_is_throttled, 120, lambda: shares)
        output(node, f"holdfast stop -t 0 {sandbox}")
        assert max(shares) < 0.3

    def test_the_pids_limit_refuses_a_fork_and_spares_the_sandbox(self, node):
        forks = "for i in $(seq 40); do sleep 600 & echo $i; done"
        done = node.run(f"holdfast run --pids-limit 16 {BUSYBOX} sh -c {shlex.quote(forks)}")
        assert "can't fork" in done.stderr and 10 <= int(done.stdout.split()[-1]) < 16

    def test_limits_are_in_the_kernel_and_outlive_a_restart_and_a_reload(self, node):
        hog = "trap 'dd if=/dev/zero of=/dev/null bs=400M count=1' TERM; echo up; while :; do sleep 1; done"
        sandbox = output(
            node, f"holdfast run -d --memory 128Mi --cpu 0.5 {BUSYBOX} sh -c {shlex.quote(hog)}"
        ).strip()
        restart(node, "systemctl daemon-reload")
        files = f"cd {GROUPS}/{sandbox}; cat memory.max memory.swap.max memory.oom.group cpu.max pids.max"
        assert output(node, files).split("\n")[:5] == [str(128 << 20), "0", "1", "50000 100000", "6400"]
        assert output(node, f"cd {GROUPS}; cat cpu.weight ../self-tests/cpu.weight") == "100\n1000\n"
        assert output(node, f"cat {GROUPS}/{sandbox}/cpu.weight") == "50\n"
        scores = f"for pid in $(<{GROUPS}/{sandbox}/cgroup.procs); do cat /proc/$pid/oom_score_adj || :; done"
        assert set(output(node, scores).split()) == {"1000"}
        output(node, f"holdfast stop -t 60 {sandbox}")
        assert (
            json.loads(output(node, "holdfast ps --all --json"))[0]["diagnostic"] == "MEMORY_LIMIT_EXCEEDED"
        )

    @pytest.mark.parametrize(
        ("damage", "words"),
        [
            ("echo max >memory.max", "memory.max reads max"),
            ("head -1 cgroup.procs >/sys/fs/cgroup/cgroup.procs", "outside the sandbox's"),
        ],
        ids=["the limit is lifted", "a process is moved out"],
    )
    def test_a_running_sandbox_that_loses_its_memory_limit_is_stopped(self, node, damage, words):
        sandbox = output(node, f"holdfast run -d --memory 128Mi {BUSYBOX} sleep 600").strip()
        uptime = "cut -d' ' -f1 /proc/uptime"
        gone = "timeout 60 sh -c 'while grep -qs . cgroup.procs; do sleep 0.2; done'"
        began, ended = map(
            float, output(node, f"cd {GROUPS}/{sandbox}; {damage}; {uptime}; {gone}; {uptime}").split()
        )
        output(node, f"holdfast logs -f {sandbox}")
        latest = json.loads(output(node, "holdfast ps --all --json"))[0]
        assert latest["diagnostic"] == "CAPABILITY_ENFORCEMENT_LOST" and words in latest["message"]
        assert ended - began < 5 and node.run(GVISOR).returncode == 1

    @pytest.mark.parametrize(
        ("sabotage", "words"),
        [
            ("echo $$ >/sys/fs/cgroup/cgroup.procs", "outside the sandbox's"),
            (
                "[[ $* == *--bundle* ]] && echo max >/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/memory.max",
                "memory.max reads max",
            ),
        ],
        ids=["leaves the cgroup", "lifts the limit"],
    )
    def test_a_runsc_that_escapes_the_limit_loses_the_capability(self, node, sabotage, words):
        (node.share / "wrapper").write_text(f'#!/bin/bash\n{sabotage}\nexec /usr/local/bin/runsc "$@"\n')
        found = found_by(
            node, "install /share/wrapper /wrapper; HOLDFAST_RUNSC=/wrapper holdfast probe --json"
        )
        assert found["CGROUP_V2_MEMORY_CONTROLLER"]["state"] == "AVAILABLE"
        assert found[MEMORY]["state"] == "UNAVAILABLE" and words in found[MEMORY]["seen"]

    def test_a_claim_of_the_warm_pool_is_held_to_its_memory_limit_which_is_verified_again(self, node):
        def spare():
            output(
                node, "timeout 120 sh -c 'until holdfast status | grep -q \"1 of 1 ready\"; do sleep 1; done'"
            )
            return output(node, f"cd {GROUPS}; ls -d */").strip("/\n")

        pool = f"HOLDFAST_WARM_POOL_SIZE=1 HOLDFAST_WARM_POOL_IMAGE={BUSYBOX} HOLDFAST_WARM_POOL_MEMORY=128Mi"
        restart(node, f"systemctl set-environment {pool}")
        hog = f"holdfast run --memory 128Mi {BUSYBOX} sh -c 'hostname; dd if=/dev/zero of=/dev/null bs=400M count=1'"
        for is_intact in True, False:
            waiting = spare()
            if not is_intact:
                output(node, f"cd {GROUPS}/{waiting}; echo max >memory.max")
            done = node.run(hog)
            assert done.returncode == 137 and "MEMORY_LIMIT_EXCEEDED" in done.stderr
            assert (done.stdout.strip() == waiting) == is_intact
        restart(node, f"systemctl unset-environment {pool}")
        assert node.run(GVISOR).returncode == 1

    @pytest.mark.slow
    def test_xfs_with_no_file_types_is_named_and_with_them_works(self, node):
        """Field case 27. The state on overlayfs is in test_self_tests.py."""
        for name, options in [("old", "-m crc=0 -n ftype=0"), ("new", "")]:
            sh(f"cd {node.share}; truncate -s 320M {name}; mkfs.xfs -q {options} {name}")
            output(
                node, f"cp --sparse=always /share/{name} /{name}.xfs; mount -m -o loop /{name}.xfs /{name}"
            )
            found = found_by(node, f"HOLDFAST_STATE_DIR=/{name} holdfast probe --json; umount /{name}")
            upper, storage = found["FILESTORE_OVERLAYFS_UPPER"], found["RUNSC_EPHEMERAL_STORAGE_HARD_LIMIT"]
            assert storage["state"] == ("AVAILABLE" if name == "new" else "UNAVAILABLE"), storage
            assert name == "new" or ("(xfs)" in upper["seen"] and "ftype=1" in upper["mend"])

    @pytest.mark.slow
    def test_the_demo_and_that_nothing_is_left(self, node, request):
        request.addfinalizer(lambda: output(node, "systemctl start holdfast"))
        output(node, "systemctl stop holdfast")
        demo = node.start_demo()
        wait_for(
            lambda: "The agent is up" in node.output(demo) or node.has_ended(demo),
            300,
            lambda: node.output(demo),
        )
        done = node.stop_demo(demo)
        assert done.returncode == 0 and "every required capability proven" in done.stdout
        assert "MEMORY_LIMIT_EXCEEDED" in done.stdout and "hello from holdfast's test target" in done.stdout
        leftovers = """
            find /sys/fs/cgroup -name 'holdfast-??????'
            losetup
            nft list tables
            pgrep -af '^runsc' || :
            ip -o link | grep -v ' lo:' || :
        """
        assert output(node, leftovers) == ""


@pytest.mark.slow
def test_a_kernel_without_the_memory_controller_ipv6_or_a_netfilter_module_and_a_cpu_without_svm(
    busybox_layer,
):
    with Vm(BINARY, cpu="max,-svm", kernel_arguments=["cgroup_disable=memory", "ipv6.disable=1"]) as vm:
        # The gateway's own rules use the first, and only a sandbox's the second, which Flatcar lacks.
        modules = ["nft_redir", "nft_connlimit"]
        for module in modules:
            output(
                vm,
                f"mkdir -p /run/modprobe.d; echo 'install {module} /bin/false' >/run/modprobe.d/{module}.conf",
            )
        start_service(vm, busybox_layer)
        for module in modules:
            output(
                vm, f"timeout 90 sh -c 'until holdfast status | grep -q \"offer {module}\"; do sleep 3; done'"
            )
            strict = found_by(vm, "holdfast status --json")[STRICT]
            assert strict["state"] == "UNAVAILABLE" and f"does not offer {module}" in strict["seen"]
            assert f"modprobe {module}" in strict["mend"]
            assert vm.run(f"holdfast run --allow-domain api.test {BUSYBOX} true").returncode == 125
            output(vm, f"rm /run/modprobe.d/{module}.conf")
        await_proven(vm, [STRICT], 180)
        found = found_by(vm, "holdfast status --json")
        assert (
            found[MEMORY]["state"] == "UNAVAILABLE"
            and "booted with cgroup_disable=memory" in found[MEMORY]["seen"]
        )
        assert "remove cgroup_disable=memory from" in found[MEMORY]["mend"]
        assert found[NESTED]["state"] == "UNAVAILABLE" and "neither vmx nor svm" in found[NESTED]["seen"]
        assert vm.run(f"holdfast run --memory 128Mi {BUSYBOX} true").returncode == 125
        assert output(vm, f"holdfast run --cpu 1 {BUSYBOX} echo ran") == "ran\n"


@pytest.mark.slow
def test_hybrid_cgroups_ipv6_and_a_newer_nfts_set_on_the_guests_kernel(busybox_layer):
    hybrid = ["systemd.unified_cgroup_hierarchy=0", "SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1"]
    with Vm(BINARY, kernel_arguments=hybrid) as vm:
        output(vm, "ip link add uplink up type dummy; ip address add 2001:db8::1/64 dev uplink")
        # The guest's own nft, if it is Debian 12's, crashes on this set.
        shutil.copytree(ASSETS / "nft/trixie/usr", vm.share / "usr", symlinks=True)
        libraries = "/share/usr/lib/x86_64-linux-gnu"
        nft = f"{libraries}/ld-linux-x86-64.so.2 --library-path {libraries} /share/usr/sbin/nft"
        output(vm, f"{nft} 'table ip theirs {{ set addresses {{ type ipv4_addr; }}; }}'")
        start_service(vm, busybox_layer)
        found = found_by(vm, "holdfast status --json")
        assert (
            found[STRICT]["state"] == "AVAILABLE"
            and "IPv6" in found["EGRESSD_STRICT_EGRESS_SELF_TEST"]["seen"]
        )
        assert found[MEMORY]["state"] == "UNAVAILABLE" and "hybrid mode" in found[MEMORY]["seen"]
        assert "systemd.unified_cgroup_hierarchy=1" in found[MEMORY]["mend"]
        assert vm.run(f"holdfast run --memory 128Mi {BUSYBOX} true").returncode == 125
        assert output(vm, f"holdfast run {BUSYBOX} echo ran") == "ran\n"
        assert output(vm, "find /sys/fs/cgroup -name 'holdfast-??????'") == ""


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.timeout(3000)
def test_python_node_and_a_jvm_size_themselves_by_the_sandbox(agent, clients, busybox_layer):
    """A guest with two CPUs is on the host's clock, so beside other tests the agent misses its deadlines."""
    agent.run(clients, "true")
    with Vm(BINARY, cpus=2) as vm:
        start_service(vm, busybox_layer)
        # The guest would take very long to pack the image itself.
        shutil.copytree(clients.removeprefix("oci:"), vm.share / "clients")
        shutil.copy(clients.packed, vm.share)
        output(vm, f"cp /share/{clients.packed.name} /var/lib/holdfast/images/; test $(nproc) = 2")
        (vm.share / "sizes").write_text("""
            nproc; free -m | sed -n 's/^Mem: *//p' | cut -d' ' -f1
            python3 -c 'import os; print(os.cpu_count(), os.sysconf("SC_PHYS_PAGES") * 4096 >> 20)'
            node -p 'os.cpus().length + " " + (os.totalmem() >> 20)'
            node -p 'v8.getHeapStatistics().heap_size_limit >> 20'
            java -Xlog:gc+init -version 2>&1 | sed -En 's/.*(CPUs|Memory|Heap Max Capacity): ([0-9]+).*/\\2/p'
        """)
        flags = "--memory 512Mi --cpus 0.8 --deny-all"
        done = vm.run(f"holdfast run -i {flags} oci:/share/clients sh -e </share/sizes", 1500)
        print(done.stdout)
        assert done.returncode == 0, done.stdout + done.stderr
        *machine, nodes_heap, cpus, memory, javas_heap = map(int, done.stdout.split())
        assert [*machine, cpus, memory] == [1, 512] * 4 and nodes_heap < 512 and javas_heap == 128

        sandbox = output(vm, f"holdfast run -d {flags} {BUSYBOX} sleep 600").strip()
        threads = f"$(sed 's|.*|/proc/&/status|' {GROUPS}/{sandbox}/cgroup.threads)"
        assert set(output(vm, f"sed -n 's/^Cpus_allowed_list://p' {threads}").split()) == {"0-1"}


@pytest.mark.slow
def test_a_checkpoint_outlives_a_power_cut_straight_after_it(busybox_layer):
    with Vm(BINARY, may_reboot=True) as vm:
        start_service(vm, busybox_layer)
        set_snapshots(vm, True)
        script = (
            "word=$RANDOM$RANDOM; echo $word >/word; trap 'test $word = $(cat /word); exit $((7 + $?))' TERM"
        )
        script += "; echo ready; while :; do sleep 1; done"
        output(vm, f"sync; holdfast run -d --name source {BUSYBOX} sh -c {shlex.quote(script)}")
        output(
            vm,
            "until holdfast logs source | grep -q ready; do sleep 1; done; holdfast checkpoint source warm",
        )
        vm.reset()
        set_snapshots(vm, True)
        assert output(vm, "holdfast wait $(holdfast stop -t 120 $(holdfast fork snapshot:warm))") == "7\n"


@pytest.mark.slow
def test_a_deep_stack_on_the_guests_kernel_keeps_its_hard_links(busybox_layer):
    """Debian 12's overlayfs reads its options in the old way, and must still find an index for many lowers."""
    layers = [
        busybox_layer,
        apart(entry("one", b"old"), hardlink("two", "one"), entry("d/gone")),
        apart(hardlink("three", "two"), entry(".wh.d")),
        *(apart(entry(f"d/{n}")) for n in range(18)),
    ]
    with Vm(BINARY) as vm:
        oci_image(vm.share / "deep", layers)
        start_service(vm, busybox_layer)
        script = "echo new >>/one; cat /three; stat -c %h /two; ls /d | wc -l"
        found = output(
            vm,
            f"""
            holdfast run --deny-all oci:/share/deep sh -c '{script}'
            ls /var/lib/holdfast/images/*.layer/erofs | wc -l
            dmesg | grep 'overlayfs.*falling back' || :
            """,
        )
    assert found.split() == ["oldnew", "3", "18", "19"]
