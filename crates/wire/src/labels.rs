//! The labels of a run that stand in for fields that `ExecutionConfig` lacks.

use std::{collections::BTreeMap, time::Duration};

use base::{
    quantity::parse_bytes,
    text::{quoted, suggest},
};
use model::sandbox::{Record, Request, lifetime};

use crate::policy;

pub type Labels = BTreeMap<String, String>;

pub const PREFIX: &str = "holdfast/";
/// The node puts it on a secret that a confined client has made.
pub const OWNER: &str = "holdfast/owner";
pub const PUBLISH: &str = "holdfast/publish";

/// A label's name after the prefix, how it is written, and how it is read.
type Field = (&'static str, fn(&Request) -> Option<String>, fn(&mut Request, &str) -> Result<(), String>);

const FIELDS: [Field; 15] = [
    (
        "user",
        |from| Some(from.user.clone()).filter(|user| !user.is_empty()),
        |to, text| set(&mut to.user, Ok(text)),
    ),
    (
        "keep-entrypoint",
        |from| when(from.keep_entrypoint),
        |to, text| set(&mut to.keep_entrypoint, flag(text)),
    ),
    (
        "pids-limit",
        |from| from.pids_limit.map(|pids| pids.to_string()),
        |to, text| set(&mut to.pids_limit, number(text)),
    ),
    ("name", |from| from.name.clone(), |to, text| set(&mut to.name, Ok(text.to_owned()))),
    (
        "timeout",
        |from| time(from.lifetime.timeout),
        |to, text| set(&mut to.lifetime.timeout, lifetime::parse(text)),
    ),
    (
        "idle-timeout",
        |from| time(from.lifetime.idle_timeout),
        |to, text| set(&mut to.lifetime.idle_timeout, lifetime::parse(text)),
    ),
    ("keep-files", |from| when(from.keep_files), |to, text| set(&mut to.keep_files, flag(text))),
    (
        "restore",
        |from| from.restore.map(|restore| restore.to_string()),
        |to, text| set(&mut to.restore, flag(text)),
    ),
    ("rm", |from| when(from.remove), |to, text| set(&mut to.remove, flag(text))),
    (
        "hostname",
        |from| from.setup.hostname.clone(),
        |to, text| set(&mut to.setup.hostname, Ok(text.to_owned())),
    ),
    (
        "publish",
        |from| list(&from.published),
        |to, text| set(&mut to.published, text.split(',').map(str::parse).collect::<Result<Vec<_>, _>>()),
    ),
    (
        "add-host",
        |from| list(&from.setup.hosts),
        |to, text| set(&mut to.setup.hosts, text.split(',').map(str::parse).collect::<Result<Vec<_>, _>>()),
    ),
    (
        "shm-size",
        |from| from.setup.shm_bytes.map(|bytes| bytes.to_string()),
        |to, text| set(&mut to.setup.shm_bytes, parse_bytes(text)),
    ),
    (
        "init",
        |from| from.setup.no_init.then(|| "false".into()),
        |to, text| set(&mut to.setup.no_init, flag(text).map(|init| !init)),
    ),
    (
        "allow-new-privileges",
        |from| when(from.setup.allow_new_privileges),
        |to, text| set(&mut to.setup.allow_new_privileges, flag(text)),
    ),
];

fn set<T>(field: &mut T, value: Result<impl Into<T>, String>) -> Result<(), String> {
    value.map(|value| *field = value.into())
}

fn when(is_set: bool) -> Option<String> {
    is_set.then(|| "true".into())
}

fn time(time: Option<Duration>) -> Option<String> {
    time.map(|time| format!("{}ms", time.as_millis()))
}

fn list(items: &[impl ToString]) -> Option<String> {
    items.iter().map(ToString::to_string).reduce(|all, one| format!("{all},{one}"))
}

/// Python writes its own as `True` and `False`.
fn flag(text: &str) -> Result<bool, String> {
    text.trim().to_lowercase().parse().map_err(|_| "it must be true or false".into())
}

fn number(text: &str) -> Result<u32, String> {
    text.trim().parse().map_err(|_| "it must be a whole number".into())
}

pub fn encode(request: &Request) -> Labels {
    let options =
        FIELDS.iter().filter_map(|(name, write, _)| Some((format!("{PREFIX}{name}"), write(request)?)));
    options.chain(policy::labels(&request.policy)).collect()
}

/// Those that it was made with, but with the rules and the ports that it has now.
pub fn of(record: &Record) -> Labels {
    let (mut labels, request) = (record.labels.clone(), &record.spec.request);
    labels.retain(|label, _| !policy::LABELS.contains(&label.as_str()));
    labels.extend(policy::labels(&request.policy));
    labels.extend(list(&request.published).map(|ports| (PUBLISH.into(), ports)));
    labels
}

/// All but the egress rules, which are read with the policy.
pub fn apply(labels: &Labels, request: &mut Request) -> Result<(), String> {
    for (label, text) in labels.iter().filter(|(label, _)| !policy::LABELS.contains(&label.as_str())) {
        let Some(name) = label.strip_prefix(PREFIX) else { continue };
        let Some((_, _, read)) = FIELDS.iter().find(|(known, ..)| *known == name) else {
            let known = FIELDS.map(|(known, ..)| format!("{PREFIX}{known}"));
            let known: Vec<_> = known.iter().map(String::as_str).chain(policy::LABELS).collect();
            return Err(format!("unknown label {}; {}", quoted(label), suggest(label, &known)));
        };
        read(request, text)
            .map_err(|cause| format!("the label {label} cannot be {}: {cause}", quoted(text)))?;
    }
    Ok(())
}
