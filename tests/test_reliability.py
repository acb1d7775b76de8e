"""AdminReliability, through the published SDK's own stubs."""

from axern.control.admin.v1 import reliability_pb2 as pb
from axern.control.admin.v1.reliability_pb2_grpc import AdminReliabilityStub

from support.system import sh, wait_for

REQUIRED = 'required_capabilities = ["NETWORK_BRIDGE"]\n'


def health(agent):
    with agent.channel() as channel:
        return (
            AdminReliabilityStub(channel)
            .GetAdminReliabilityHealth(pb.GetAdminReliabilityHealthRequest())
            .health
        )


def signals(found):
    names = map(pb.AdminReliabilitySignalCode.Name, (one.code for one in found.signals))
    return {name.removeprefix("ADMIN_RELIABILITY_SIGNAL_CODE_") for name in names}


def test_consistency_is_what_check_finds_and_repairs_nothing(new_agent, busybox):
    agent = new_agent(REQUIRED).start()
    agent.detach(busybox, "sleep 600")
    well = health(agent)
    assert (well.status, signals(well), well.node_fleet_health.ready_nodes) == (
        pb.ADMIN_RELIABILITY_STATUS_OK,
        set(),
        1,
    )
    assert (well.consistency.status, well.consistency.counts.active_allocations) == (
        pb.CONSISTENCY_STATUS_OK,
        1,
    )

    sh(f"cd {agent.state_dir}/sandboxes; mkdir $(seq -f %012.0f 101)")
    with agent.channel() as channel:
        found = AdminReliabilityStub(channel).CheckConsistency(pb.CheckConsistencyRequest()).snapshot
    assert (found.status, found.counts.issues, len(found.issues), found.truncated) == (
        pb.CONSISTENCY_STATUS_INCONSISTENT,
        101,
        100,
        True,
    )
    first = found.issues[0]
    assert (first.status, first.severity, first.node_id) == (
        "STRAY",
        pb.CONSISTENCY_ISSUE_SEVERITY_WARNING,
        "n1",
    )
    assert first.detail == f"directory {agent.state_dir}/sandboxes/000000000001"
    assert signals(health(agent)) == {"CONSISTENCY_ISSUES"}
    agent.ok("check", "--repair")
    assert health(agent).status == pb.ADMIN_RELIABILITY_STATUS_OK


def test_a_node_that_lacks_a_required_capability_is_degraded(new_agent):
    found = health(new_agent('required_capabilities = ["NETWORK_BPFNET"]').start())
    assert (found.status, signals(found)) == (pb.ADMIN_RELIABILITY_STATUS_DEGRADED, {"NODE_FLEET"})
    assert (found.node_fleet_health.ready_nodes, found.node_fleet_health.not_ready_nodes) == (0, 1)


def test_a_device_plugin_that_cannot_register_is_a_failing_component(new_agent):
    agent = new_agent(REQUIRED + 'kubernetes = {device_plugin = true, kubelet_dir = "/run/absent"}').start()
    wait_for(lambda: signals(health(agent)) == {"RECONCILE_FAILURES"})
    assert [one.component for one in health(agent).reconcile_components if one.last_error] == [
        "device-plugin"
    ]


def test_reports_that_cannot_be_delivered_are_retries(cluster):
    plane, agent, lifecycle = cluster.join(REQUIRED)
    plane.stop()
    lifecycle.create("a")
    wait_for(lambda: health(agent).due_allocation_lifecycle_retries == 1)
    found = health(agent)
    assert signals(found) == {"ALLOCATION_LIFECYCLE_RETRIES", "RECONCILE_FAILURES"}
    failing = [one for one in found.reconcile_components if one.consecutive_failures]
    assert len(failing) == found.reconcile_unhealthy_components > 0
    assert all(one.last_error and one.HasField("last_error_at") for one in failing)
    plane.start()
    wait_for(lambda: health(agent).allocation_lifecycle_retries == 0, 60)
    wait_for(lambda: health(agent).status == pb.ADMIN_RELIABILITY_STATUS_OK, 60, lambda: str(health(agent)))
