//! The status as one screen. Pure.
//!
//! Failures come first. Each root cause is told once, with what follows from it beneath it and
//! the mend last.

use base::{
    quantity::{format_bytes, format_cpu},
    text::printable,
};
use cluster::{kubelet, kubernetes::Kubernetes};

use crate::{
    cli::terminal::age,
    status::{Capability, ControlPlane, Identity, Snapshots, Status, Transition, WarmPool},
};

const GREEN: &str = "32";
const RED: &str = "31";
const YELLOW: &str = "33";
const BOLD: &str = "1";
const DIM: &str = "2";
/// The longest platform name, as a consequence.
const NAME_WIDTH: usize = 39;
const LABEL_WIDTH: usize = 15;
/// Enough for one failure and its recovery. The JSON has more.
const MAX_TRANSITIONS: usize = 6;
const RECENT_SECONDS: u64 = 24 * 3600;

#[derive(Clone, Copy)]
pub struct Style {
    pub colour: bool,
    /// Lines are wrapped only on a terminal.
    pub width: Option<usize>,
}

struct Screen {
    style: Style,
    name_width: usize,
    lines: Vec<String>,
}

pub fn render(status: &Status, live: bool, style: Style) -> String {
    let longest = status.capabilities.iter().map(|one| one.name.chars().count()).max().unwrap_or(0);
    let mut screen = Screen { style, name_width: longest.clamp(NAME_WIDTH, 48), lines: Vec::new() };
    screen.headline(status, live);
    screen.capabilities(&status.capabilities);
    screen.lines.push(String::new());
    screen.resources(status, live);
    screen.transitions(&status.transitions);
    screen.lines.join("\n")
}

impl Screen {
    fn paint(&self, code: &str, text: &str) -> String {
        if self.style.colour { format!("\x1b[{code}m{text}\x1b[0m") } else { text.into() }
    }

    /// `label`, then `text` wrapped so that it stays clear of the label's column.
    fn paragraph(&mut self, label: &str, code: &str, text: &str) {
        let indent = label.chars().count();
        let room = self.style.width.map_or(usize::MAX, |width| width.saturating_sub(indent).max(30));
        let mut rows: Vec<String> = Vec::new();
        for word in printable(text).split(' ') {
            match rows.last_mut().filter(|row| row.chars().count() + 1 + word.chars().count() <= room) {
                Some(row) => row.extend([" ", word]),
                None => rows.push(word.into()),
            }
        }
        let margins = [self.paint(code, label)].into_iter().chain(std::iter::repeat(" ".repeat(indent)));
        self.lines.extend(margins.zip(rows).map(|(margin, row)| margin + &row));
    }

    fn field(&mut self, label: &str, text: &str) {
        self.paragraph(&format!("{label:LABEL_WIDTH$}"), BOLD, text);
    }

    fn headline(&mut self, status: &Status, live: bool) {
        let missing =
            status.capabilities.iter().filter(|one| one.required && one.state != "AVAILABLE").count();
        let state = if status.draining { "draining" } else { "ready" };
        let (code, verdict) = match missing {
            _ if !status.ready => (YELLOW, "warming up: it is still testing this machine".into()),
            0 if status.draining => (YELLOW, "draining, with every required capability proven".into()),
            0 => (GREEN, "ready, with every required capability proven".into()),
            1 => (RED, format!("{state}, but 1 required capability is missing")),
            _ => (RED, format!("{state}, but {missing} required capabilities are missing")),
        };
        let uptime = if live { format!(", up {}", age(status.uptime_seconds)) } else { String::new() };
        let node = self.paint(BOLD, &printable(&status.node_id));
        self.lines.push(format!(
            "{node} is {} (holdfast {}{uptime})",
            self.paint(code, &verdict),
            printable(&status.version)
        ));
    }

    fn row(&mut self, capability: &Capability, branch: &str, detail: &str) {
        let (code, mark) = match capability.state.as_str() {
            "AVAILABLE" => (GREEN, '✓'),
            _ if !capability.required => (DIM, '-'),
            "UNAVAILABLE" => (RED, '✗'),
            _ => (YELLOW, '?'),
        };
        let name = format!("{:1$}", format!("{branch}{}", printable(&capability.name)), self.name_width);
        let lead = format!(
            "{} {name} {}",
            self.paint(code, &mark.to_string()),
            self.paint(code, &format!("{:11}", printable(&capability.state)))
        );
        let room =
            self.style.width.map_or(usize::MAX, |width| width.saturating_sub(name.chars().count() + 21));
        // What was seen of a working capability is the first thing to go on a narrow terminal.
        let detail =
            Some(printable(detail)).filter(|detail| !detail.is_empty() && detail.chars().count() <= room);
        let detail = detail.map(|detail| format!("  {}", self.paint(DIM, &detail))).unwrap_or_default();
        self.lines.push(format!("{lead} {:>4}{detail}", age(capability.age_seconds)));
    }

    fn capabilities(&mut self, all: &[Capability]) {
        let (disabled, active): (Vec<_>, Vec<_>) = all.iter().partition(|one| one.reason_code == "DISABLED");
        let (available, failing): (Vec<_>, Vec<_>) =
            active.into_iter().partition(|one| one.state == "AVAILABLE");
        let mut roots: Vec<&Capability> = failing.iter().copied().filter(|one| one.cause.is_none()).collect();
        roots.sort_by_key(|root| !root.required);
        while let Some(&first) = roots.first() {
            // One missing runsc fails four self-tests in the same words.
            let alike: Vec<_> =
                roots.extract_if(.., |root| (&root.seen, &root.mend) == (&first.seen, &first.mend)).collect();
            self.lines.push(String::new());
            for root in alike {
                self.row(root, "", &root.reason_code);
                failing
                    .iter()
                    .filter(|one| one.cause.as_ref() == Some(&root.name))
                    .for_each(|one| self.row(one, "└ ", ""));
            }
            self.paragraph("  Cause: ", BOLD, &first.seen);
            // Left to the terminal to wrap, so that a command in it can be copied whole.
            self.lines
                .extend(first.mend.as_ref().map(|mend| self.paint(BOLD, "  Mend:  ") + &printable(mend)));
        }
        self.lines.push(String::new());
        available.into_iter().chain(disabled).for_each(|one| self.row(one, "", &one.seen));
    }

    fn transitions(&mut self, all: &[Transition]) {
        let recent = all.iter().filter(|one| one.age_seconds < RECENT_SECONDS).take(MAX_TRANSITIONS);
        for (one, label) in recent.zip(["Recently"].into_iter().chain(std::iter::repeat(""))) {
            let what = match (&one.sandbox, one.reason_code.as_str()) {
                (Some(id), _) => {
                    format!("sandbox {id} lost {} and was stopped: {}", one.capability, one.seen)
                }
                (None, code @ ("AVAILABLE" | "RECOVERY_PENDING")) => format!("{} {code}", one.capability),
                (None, code) => format!("{} {code}: {}", one.capability, one.seen),
            };
            self.field(label, &format!("{} ago, {what}", age(one.age_seconds)));
        }
    }

    fn resources(&mut self, status: &Status, live: bool) {
        let runsc = status.runsc.as_ref().map_or_else(
            || "none that can be used".into(),
            |runsc| {
                let workaround = if runsc.namespace_workaround {
                    "; its faulty namespace check is worked around"
                } else {
                    ""
                };
                format!("{} at {} ({:.19}){workaround}", runsc.version, runsc.path, runsc.binary_digest)
            },
        );
        self.field("runsc", &runsc);
        let (used, all) = (status.capacity.committed, status.capacity.allocatable);
        let share = |used: u64, all: u64| format!("{} of {}", format_bytes(used), format_bytes(all));
        let capacity = format!(
            "memory {}, storage {} ({} free), CPU {} of {}",
            share(used.memory_bytes, all.memory_bytes),
            share(used.ephemeral_storage_bytes, all.ephemeral_storage_bytes),
            format_bytes(status.capacity.free_disk_bytes),
            format_cpu(used.cpu_milli),
            format_cpu(all.cpu_milli)
        );
        self.field("Committed", &capacity);
        if let Some(fit) = &status.capacity_group {
            let verdict = if fit.fits { "this machine fits it" } else { "this machine falls short of it" };
            let caveat = if fit.covers_hardware() { "" } else { " (it gives no profile to compare)" };
            self.field("Capacity group", &format!("{}; {verdict}{caveat}", fit.group_id));
        }
        if live {
            let (count, slots) = (&status.sandboxes, status.capacity.slots);
            self.field(
                "Sandboxes",
                &format!(
                    "{} active, {} starting, {} ended; {slots} slots",
                    count.active, count.starting, count.stopped
                ),
            );
            for import in &status.imports {
                self.field("Importing", &format!("{}: {}", import.image, import.progress()));
            }
            if let Some(pool) = &status.warm_pool {
                self.field("Warm pool", &warm_pool(pool));
                for one in &pool.templates {
                    let kinds =
                        [one.deny_all.then_some(", deny-all"), one.for_restore.then_some(", for restores")];
                    let kind: String = kinds.into_iter().flatten().collect();
                    let problem =
                        one.problem.as_ref().map(|problem| format!("; {problem}")).unwrap_or_default();
                    self.field(
                        "Template",
                        &format!("{}{kind}: {} of {} ready{problem}", one.name, one.ready, one.size),
                    );
                }
            }
            if let stored @ Snapshots { count: 1.., .. } = &status.snapshots {
                let most = stored.max_size_bytes.map(|bytes| format!(" of {}", format_bytes(bytes)));
                self.field(
                    "Snapshots",
                    &format!(
                        "{}, in {}{}",
                        stored.count,
                        format_bytes(stored.size_bytes),
                        most.unwrap_or_default()
                    ),
                );
            }
            if status.draining {
                self.paragraph(
                    &format!("{:LABEL_WIDTH$}", "Draining"),
                    YELLOW,
                    "it takes no new work until: sudo holdfast resume",
                );
            }
            self.field(
                "Control plane",
                &status.control_plane.as_ref().map_or_else(|| "none; this node is stand-alone".into(), link),
            );
            if let Some(link @ ControlPlane { identity: Some(own), .. }) = &status.control_plane {
                let code = if own.state == "VALID" { BOLD } else { RED };
                self.paragraph(&format!("{:LABEL_WIDTH$}", "Identity"), code, &identity(own));
                let none = "none: it takes no allocations until control_plane.listen is set";
                self.field("Listener", link.node_target.as_deref().unwrap_or(none));
            }
            if let Some(cluster) = &status.kubernetes {
                self.field("Kubernetes", &kubernetes(cluster));
            }
            if let Some(plugin) = &status.device_plugin {
                self.field("Device plugin", &device_plugin(plugin));
            }
        }
        status
            .warnings
            .iter()
            .for_each(|warning| self.paragraph(&format!("{:LABEL_WIDTH$}", "Warning"), YELLOW, warning));
    }
}

fn warm_pool(pool: &WarmPool) -> String {
    let misses = pool.misses.iter().filter(|(_, count)| **count > 0);
    let misses: Vec<_> = misses.map(|(reason, count)| format!("{count} for {reason}")).collect();
    let parts = [
        Some(format!("{} of {} ready, {} claimed so far", pool.ready, pool.size, pool.claims)),
        (!misses.is_empty()).then(|| format!("started cold: {}", misses.join(", "))),
        pool.problem.clone(),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
}

fn link(link: &ControlPlane) -> String {
    let last = link.last_report_age_seconds.map_or_else(
        || "no report delivered yet".into(),
        |seconds| format!("last report {} ago", age(seconds)),
    );
    let counts = [
        (link.unsent_reports as u64, "waiting to be sent"),
        (link.rejected_reports, "rejected for good; see the log"),
    ];
    let counts =
        counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!(", {count} {what}"));
    let last = last + &counts.collect::<String>();
    let Some(error) = &link.error else { return format!("{}, {last}", link.endpoint) };
    let is_explained =
        error.starts_with("it answered") || link.identity.as_ref().is_some_and(|own| own.state != "VALID");
    let advice = if is_explained { "" } else { "; check the endpoint and the certificates" };
    format!("{} is DOWN ({last}): {error}. Local work goes on{advice}", link.endpoint)
}

fn kubernetes(cluster: &Kubernetes) -> String {
    let last = cluster.last_write_age_seconds.map_or_else(
        || "nothing written yet".into(),
        |seconds| format!("{} labels written {} ago", cluster.labels.len(), age(seconds)),
    );
    match &cluster.error {
        None => format!("Node {}, {last}", cluster.node_name),
        Some(error) => {
            format!("Node {} may be STALE ({last}): {error}. Local work goes on", cluster.node_name)
        }
    }
}

fn device_plugin(plugin: &kubelet::Status) -> String {
    let kubelet::Status { resource, slots, healthy, pods, .. } = plugin;
    let held: usize = pods.iter().map(|pod| pod.slots).sum();
    let state = if plugin.registered { "" } else { "; the kubelet is NOT watching them" };
    format!("{healthy} of {slots} slots of {resource} are healthy, and pods hold {held}{state}")
}

fn identity(own: &Identity) -> String {
    let (name, end) =
        (own.spiffe_id.as_deref().unwrap_or("its certificate"), own.expires_at.as_deref().unwrap_or(""));
    let state = match own.state.as_str() {
        "VALID" => format!("is valid until {end}"),
        "EXPIRED" => format!("has EXPIRED, at {end}"),
        "REVOKED" => "is REVOKED by the control plane".into(),
        other => format!("is {other}"),
    };
    format!(
        "{name} {state}{}",
        own.problem.as_ref().map(|problem| format!(": {problem}")).unwrap_or_default()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status() -> Status {
        serde_json::from_str(include_str!("../../../tests/golden/status.json")).unwrap()
    }

    #[test]
    fn the_screen_is_as_reviewed() {
        let screen = render(&status(), true, Style { colour: false, width: Some(100) });
        assert_eq!(screen + "\n", include_str!("../../../tests/golden/status.txt"));
    }

    #[test]
    fn text_from_outside_cannot_drive_the_terminal() {
        let mut status = status();
        status.capabilities.iter_mut().for_each(|capability| capability.seen = "\x1b[2J".into());
        assert!(!render(&status, true, Style { colour: false, width: None }).contains('\x1b'));
    }
}
