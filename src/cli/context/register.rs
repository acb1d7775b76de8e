//! Listing the clients' certificates, and revoking them.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use base::{
    quantity::{format_bytes, format_cpu},
    text::{clip, printable, quoted},
};
use cluster::control_plane::spiffe::Holder;
use host::{clock, pem};
use model::confinement::Confinement;
use rustls::pki_types::CertificateDer;
use serde::Serialize;

use super::make::CERTIFICATE;
use crate::{
    api::{
        clients::{Client, Clients, ID_DIGITS},
        tls,
    },
    cli::terminal,
};

/// Its JSON is a promise: fields are added, never changed.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    id: String,
    owner: Option<String>,
    state: &'static str,
    expires_at: String,
    dir: Option<String>,
    max_sandboxes: Option<usize>,
    max_memory_bytes: Option<u64>,
    max_cpu_milli: Option<u64>,
    max_storage_bytes: Option<u64>,
    max_snapshot_bytes: Option<u64>,
    widest_policy: Option<String>,
}

impl From<&Client> for Row {
    fn from(client: &Client) -> Self {
        let (terms, expires_ms) =
            (client.confinement.as_ref(), client.expires_unix_seconds.saturating_mul(1000));
        let quota = terms.map(|terms| terms.quota);
        let limits = quota.map(|quota| quota.limits).unwrap_or_default();
        Self {
            id: client.key_digest.chars().take(ID_DIGITS).collect(),
            owner: terms.map(|terms| terms.owner.to_string()),
            state: match (client.is_revoked, expires_ms < clock::unix_millis()) {
                (true, _) => "REVOKED",
                (false, true) => "EXPIRED",
                (false, false) => "VALID",
            },
            expires_at: wire::timestamp(expires_ms).to_string(),
            dir: client.dir.clone(),
            max_sandboxes: quota.map(|quota| quota.sandboxes),
            max_memory_bytes: limits.memory_bytes,
            max_cpu_milli: limits.cpu_milli,
            max_storage_bytes: limits.storage_bytes,
            max_snapshot_bytes: quota.and_then(|quota| quota.snapshot_bytes),
            widest_policy: terms.and_then(|terms| terms.widest_policy.as_ref()).map(ToString::to_string),
        }
    }
}

impl Row {
    fn rights(&self) -> String {
        let size = |what: &str, bytes: Option<u64>| Some(format!("{what} {}", format_bytes(bytes?)));
        let parts = [
            self.max_sandboxes.map(|count| format!("sandboxes {count}")),
            self.max_cpu_milli.map(|milli| format!("CPUs {}", format_cpu(milli))),
            size("memory", self.max_memory_bytes),
            size("storage", self.max_storage_bytes),
            size("snapshots", self.max_snapshot_bytes),
            self.widest_policy.as_ref().map(|policy| format!("egress {}", clip(policy, 60))),
        ];
        parts.into_iter().flatten().reduce(|all, one| format!("{all}, {one}")).unwrap_or_else(|| "all".into())
    }
}

/// A damaged file is told of and passed over: the agent refuses its client.
fn readable(clients: &Clients) -> Result<Vec<Client>> {
    let told =
        |client: Result<Client>| client.inspect_err(|error| terminal::complain(&format!("{error:#}"))).ok();
    Ok(clients.all()?.into_iter().filter_map(told).collect())
}

fn authority(tls_dir: &Path) -> Result<Vec<CertificateDer<'static>>> {
    pem::certificates(&tls_dir.join(tls::CA))
        .context("api.tls_dir has no authority; if the agent has a --config, give the same here")
}

pub fn list(tls_dir: &Path, as_json: bool) -> Result<()> {
    authority(tls_dir)?;
    let mut rows: Vec<Row> = readable(&Clients::within(tls_dir))?.iter().map(Row::from).collect();
    rows.sort_by(|a, b| (&a.owner, &a.expires_at).cmp(&(&b.owner, &b.expires_at)));
    if as_json {
        return terminal::print(&serde_json::to_string_pretty(&rows)?);
    }
    let heading = ["ID", "OWNER", "STATE", "EXPIRES", "MADE IN", "RIGHTS"].map(String::from);
    let cells = rows.iter().map(|row| {
        let [owner, dir] = [&row.owner, &row.dir].map(|text| text.as_deref().unwrap_or("-"));
        [&row.id, owner, row.state, &row.expires_at, dir, &row.rights()].map(printable)
    });
    terminal::print(&terminal::table(&[heading].into_iter().chain(cells).collect::<Vec<_>>()))
}

/// It may be older than the files of clients, and so have none.
fn holder_of(path: &Path, clients: &Clients) -> Result<Client> {
    let file = if path.is_dir() { path.join(CERTIFICATE) } else { path.into() };
    let holder = Holder::of(pem::certificates(&file)?.first().context("it holds no certificate")?)?;
    Ok(clients.get(&holder.key_digest).ok().flatten().unwrap_or_else(|| Client::of(&holder)))
}

pub fn revoke(tls_dir: &Path, wanted: &str) -> Result<()> {
    let authority = authority(tls_dir)?;
    let clients = Clients::within(tls_dir);
    let mut found = readable(&clients)?;
    found.retain(|client| {
        client.confinement.as_ref().is_some_and(|terms| terms.owner.as_str() == wanted)
            || (wanted.len() >= ID_DIGITS && client.key_digest.starts_with(wanted))
    });
    if found.is_empty() {
        if !Path::new(wanted).exists() {
            bail!(
                "{} is no owner, id, directory or file; `holdfast context --list` lists the certificates",
                quoted(wanted)
            );
        }
        let client = holder_of(Path::new(wanted), &clients)?;
        let is_it = |ca: &_| Holder::of(ca).is_ok_and(|ca| ca.key_digest == client.key_digest);
        ensure!(
            !authority.iter().any(|ca| is_it(&ca[..])),
            "that is the authority's certificate; name the client's, {CERTIFICATE}"
        );
        found.push(client);
    }
    for client in &mut found {
        client.is_revoked = true;
        clients.put(client)?;
        terminal::print(&Row::from(&*client).id)?;
    }
    if found.len() > 1 {
        terminal::complain(&format!(
            "these are all {} certificates of that owner; an id names only one",
            found.len()
        ));
    }
    if let Some(Confinement { owner, .. }) = found.iter().find_map(|client| client.confinement.as_ref()) {
        terminal::complain(&format!(
            "any sandboxes of {owner} go on; `holdfast ps --filter owner={owner}` lists them"
        ));
    }
    Ok(())
}
