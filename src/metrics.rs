//! The Prometheus metrics. Their names and labels are a promise, and docs/monitoring.md lists them.
//!
//! No label's value comes from a user or a sandbox, so their number is fixed by the configuration.

use std::sync::{LazyLock, atomic::AtomicU64};

use anyhow::Result;
use model::{
    capability::admission::{Refusal, Resources},
    sandbox::{Diagnostic, EndReason},
};
use node::Node;
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::{ConstCounter, Counter},
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::Registry,
};
use strum::VariantNames;

use crate::status::Status;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels = Vec<(&'static str, String)>;

static CALLS: LazyLock<Family<Labels, Counter>> = LazyLock::new(Family::default);

/// `method` must be one of a fixed set.
pub fn count_call(method: &str, code: tonic::Code) {
    CALLS.get_or_create(&[label("method", method), label("code", &format!("{code:?}"))].concat()).inc();
}

struct Page(Registry);

impl Page {
    fn gauge(&mut self, name: &str, help: &str, value: u64) {
        self.0.register(name, help, ConstGauge::new(value));
    }

    fn gauges(&mut self, name: &str, help: &str, rows: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Gauge<u64, AtomicU64>>::default();
        for (labels, value) in rows {
            family.get_or_create(&labels).set(value);
        }
        self.0.register(name, help, family);
    }

    /// Of counts that are kept elsewhere.
    fn counters<'a>(
        &mut self,
        name: &str,
        help: &str,
        by: &'static str,
        rows: impl IntoIterator<Item = (&'a str, u64)>,
    ) {
        let family = Family::<Labels, Counter>::default();
        for (value, count) in rows {
            family.get_or_create(&label(by, value)).inc_by(count);
        }
        self.0.register(name, help, family);
    }
}

fn label(name: &'static str, value: &str) -> Labels {
    vec![(name, value.into())]
}

pub fn render(node: &Node, status: &Status) -> Result<String> {
    let mut page = Page(Registry::with_prefix("holdfast"));
    describe_node(&mut page, status);
    describe_capacity(&mut page, status);
    describe_events(&mut page, node);
    describe_traffic(&mut page, node);
    let (mut text, mut process) = (String::new(), Page(Registry::with_prefix("process")));
    describe_process(&mut process)?;
    prometheus_client::encoding::text::encode_registry(&mut text, &page.0)?;
    encode(&mut text, &process.0)?;
    Ok(text)
}

fn describe_node(page: &mut Page, status: &Status) {
    page.gauges("build_info", "The agent's version", [(label("version", &status.version), 1)]);
    page.gauge("ready", "Whether every provider has answered", status.ready.into());
    page.gauge(
        "healthy",
        "Whether it is ready, with every required capability available",
        status.healthy.into(),
    );
    page.gauge("draining", "Whether it takes no new work", status.draining.into());
    page.gauge("warnings", "How many warnings its status shows", status.warnings.len() as u64);
    let capabilities = status.capabilities.iter().map(|one| {
        let labels = [label("capability", &one.name), label("required", &one.required.to_string())].concat();
        (labels, u64::from(one.state == "AVAILABLE"))
    });
    page.gauges("capability_available", "Whether a capability is proven now", capabilities);
    page.gauge("imports_in_progress", "Images that are being imported", status.imports.len() as u64);
    let count = &status.sandboxes;
    let states = [("STARTING", count.starting), ("ACTIVE", count.active), ("STOPPED", count.stopped)];
    page.gauges(
        "sandboxes",
        "The sandboxes on record",
        states.map(|(state, count)| (label("state", state), count as u64)),
    );
    page.gauge("snapshots", "Snapshots that have a name", status.snapshots.count as u64);
    page.gauge("snapshots_size_bytes", "What all snapshots take on the disk", status.snapshots.size_bytes);
    if let Some(pool) = &status.warm_pool {
        page.gauge("warm_pool_size", "How many sandboxes it is to keep booted", pool.size as u64);
        page.gauge("warm_pool_ready", "Sandboxes that are booted and wait for a claim", pool.ready as u64);
        page.0.register(
            "warm_pool_claims",
            "Sandboxes that started in one of them",
            ConstCounter::new(pool.claims),
        );
        let misses = pool.misses.iter().map(|(reason, count)| (reason.as_str(), *count));
        page.counters("warm_pool_misses", "Sandboxes that started cold", "reason", misses);
    }
    if let Some(cluster) = &status.kubernetes {
        page.gauge(
            "kubernetes_connected",
            "Whether the Node's labels are up to date",
            cluster.connected.into(),
        );
    }
    if let Some(plugin) = &status.device_plugin {
        page.gauge(
            "device_plugin_registered",
            "Whether the kubelet watches the slots",
            plugin.registered.into(),
        );
        page.gauge(
            "device_plugin_healthy_slots",
            "The slots that the scheduler may fill",
            plugin.healthy as u64,
        );
    }
    if let Some(link) = &status.control_plane {
        page.gauge("control_plane_connected", "Whether the last report was delivered", link.connected.into());
        page.gauge(
            "unsent_reports",
            "Reports of allocations that wait for delivery",
            link.unsent_reports as u64,
        );
        page.0.register(
            "rejected_reports",
            "Reports that were rejected for good",
            ConstCounter::new(link.rejected_reports),
        );
        if let Some(left) = link.identity.as_ref().map(|own| own.seconds_left.unwrap_or(0)) {
            page.gauge("certificate_remaining_seconds", "Until the node's certificate expires", left);
        }
    }
}

fn describe_capacity(page: &mut Page, status: &Status) {
    let capacity = &status.capacity;
    let mut resource = |name: &str, of: fn(&Resources) -> u64| {
        page.gauge(
            &format!("allocatable_{name}"),
            "What sandboxes may have in all",
            of(&capacity.allocatable),
        );
        page.gauge(&format!("committed_{name}"), "What sandboxes are charged for", of(&capacity.committed));
    };
    resource("memory_bytes", |amounts| amounts.memory_bytes);
    resource("storage_bytes", |amounts| amounts.ephemeral_storage_bytes);
    resource("cpu_millicores", |amounts| amounts.cpu_milli);
    page.gauge("free_disk_bytes", "What the disk has free for new sandboxes", capacity.free_disk_bytes);
    page.gauge("slots", "How many sandboxes can exist at once", capacity.slots as u64);
}

fn describe_events(page: &mut Page, node: &Node) {
    let counters = &node.sandboxes.counters;
    let families = [
        (
            "sandboxes_ended",
            "Sandboxes that have ended",
            &counters.endings,
            "diagnostic",
            [Diagnostic::VARIANTS, &["NONE"]].concat(),
        ),
        (
            "end_reasons",
            "Why sandboxes have ended",
            &counters.end_reasons,
            "reason",
            EndReason::VARIANTS.into(),
        ),
        (
            "refusals",
            "Requests that were not admitted",
            &counters.refusals,
            "reason",
            Refusal::VARIANTS.into(),
        ),
        (
            "image_imports",
            "Requests for an image, cached or not",
            &counters.imports,
            "outcome",
            vec!["ready", "failed"],
        ),
    ];
    for (name, help, family, label, values) in families {
        // A series that begins at 1 would hide its first event from increase().
        values.into_iter().for_each(|value| drop(family.get_or_create(&[(label, value)])));
        page.0.register(name, help, family.clone());
    }
    page.0.register(
        "sandbox_start_seconds",
        "From admission until the workload runs",
        counters.starts.clone(),
    );
    page.0.register(
        "images_collected",
        "Unused images that were removed to free space",
        counters.images_collected.clone(),
    );
    page.0.register(
        "repairs",
        "Differences between the records and the kernel that were repaired",
        counters.repairs.clone(),
    );
}

/// A count that cannot be read is left out, since a zero would look like a restart.
fn describe_traffic(page: &mut Page, node: &Node) {
    page.0.register("api_calls", "Calls of the gRPC services", CALLS.clone());
    if let Some([denied, allowed]) = node.machine.egressd.verdicts() {
        let rows = [("allowed", allowed), ("denied", denied)];
        page.counters("egress_verdicts", "Lookups and connections that were judged", "verdict", rows);
    }
    if let Some(traffic) = node.machine.network.traffic() {
        let rows = [("received", traffic.received_bytes), ("sent", traffic.sent_bytes)];
        page.counters("network_bytes", "What all sandboxes have received and sent", "direction", rows);
    }
}

fn describe_process(page: &mut Page) -> Result<()> {
    let process = procfs::process::Process::myself()?;
    let stat = process.stat()?;
    page.gauge("resident_memory_bytes", "The agent's resident memory", stat.rss * procfs::page_size());
    page.gauge("open_fds", "The agent's open descriptors", process.fd_count()? as u64);
    let seconds = (stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64;
    page.0.register("cpu_seconds", "The agent's CPU time", ConstCounter::new(seconds));
    Ok(())
}
