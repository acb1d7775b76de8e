//! Making one client's files for the SDK, and the authority if there is none.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::{OpenOptionsExt, lchown},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use base::files;
use cluster::control_plane::spiffe::Holder;
use host::facts;
use model::{config::Config, confinement::Confinement};
use rcgen::KeyPair;

use crate::{
    api::{
        clients::{Client, Clients},
        issuing::{self, SERVER_NAME},
        tls,
    },
    cli::terminal,
};

const CA_KEY: &str = "ca.key";
pub const CERTIFICATE: &str = "client.pem";
const DEFAULT_ENDPOINT: &str = "127.0.0.1:25000";

/// Makes `dir` with all of `contents` or not at all, for its owner alone.
fn write_dir(dir: &Path, contents: &[(&str, String)], owner: Option<(u32, u32)>) -> Result<()> {
    let write = || {
        let parent = dir.parent().unwrap_or(dir);
        fs::create_dir_all(parent)?;
        let draft = tempfile::Builder::new()
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
            .tempdir_in(parent)?;
        let give = |path: &Path| owner.map_or(Ok(()), |(uid, gid)| lchown(path, Some(uid), Some(gid)));
        for (name, content) in contents {
            let mut file =
                File::options().write(true).create_new(true).mode(0o600).open(draft.path().join(name))?;
            file.write_all(content.as_bytes()).and_then(|()| file.sync_all())?;
            give(&draft.path().join(name))?;
        }
        give(draft.path())?;
        fs::rename(draft.path(), dir)
    };
    write().with_context(|| format!("cannot make {}", dir.display()))
}

/// Returns the authority's certificate and key.
fn ensure_authority(dir: &Path) -> Result<(String, KeyPair)> {
    if files::children(dir).is_empty() {
        let authority = issuing::authority()?;
        let server = issuing::server(&authority.key)?;
        let contents = [
            (tls::CA, authority.certificate.pem()),
            (CA_KEY, authority.key.serialize_pem()),
            (tls::CERTIFICATE, server.certificate.pem()),
            (tls::KEY, server.key.serialize_pem()),
        ];
        write_dir(dir, &contents, None)?;
    }
    let key = files::read(&dir.join(CA_KEY))
        .context("api.tls_dir has an authority that this command did not make, so it cannot issue from it")?;
    Ok((
        files::read(&dir.join(tls::CA))?,
        KeyPair::from_pem(&key).context("ca.key in api.tls_dir is not a PEM key")?,
    ))
}

pub fn context(
    config: &Config,
    dir: &Path,
    endpoint: Option<String>,
    life: Duration,
    confinement: Option<Confinement>,
) -> Result<()> {
    let dir = std::path::absolute(dir)?;
    ensure!(
        !dir.is_file() && files::children(&dir).is_empty(),
        "{} exists; name a new directory",
        dir.display()
    );
    let listening = config.api.listen.map(facts::reachable_at);
    let endpoint = endpoint.or(listening).unwrap_or_else(|| DEFAULT_ENDPOINT.into());
    let has_port =
        endpoint.parse::<hyper::http::uri::Authority>().is_ok_and(|authority| authority.port().is_some());
    ensure!(has_port, "--endpoint must be of the form HOST:PORT");

    let (ca, ca_key) = ensure_authority(&config.api.tls_dir)?;
    let issuing::Issued { certificate, key } = issuing::client(life, confinement.is_some(), &ca_key)?;
    let client = Client {
        dir: Some(dir.display().to_string()),
        confinement,
        ..Client::of(&Holder::of(certificate.der())?)
    };
    // The SDK takes a relative path as from its own working directory.
    let at = |name: &str| dir.join(name).display().to_string();
    let files = serde_json::json!({"ca_cert": at("ca.pem"), "cert": at(CERTIFICATE), "key": at("client.key"), "server_name": SERVER_NAME});
    let context = serde_json::json!({"current_context": "holdfast", "contexts": {"holdfast": {"endpoint": endpoint, "tls": files}}});
    let contents = [
        ("config.json", format!("{context:#}\n")),
        ("ca.pem", ca),
        (CERTIFICATE, certificate.pem()),
        ("client.key", key.serialize_pem()),
    ];
    // First, so that no certificate exists which could not be revoked by its owner's name.
    match Clients::within(&config.api.tls_dir).put(&client) {
        // One that is not confined works without its file, so api.tls_dir may be read-only.
        Err(error) if client.confinement.is_none() => {
            terminal::complain(&format!("`context --list` will not show this certificate: {error:#}"));
        }
        stored => stored?,
    }
    write_dir(&dir, &contents, terminal::invoker())?;

    terminal::print(&at("config.json"))?;
    if config.api.listen.is_none() {
        terminal::complain(&format!(
            "the agent does not listen on TCP yet: set listen = \"{DEFAULT_ENDPOINT}\" under [api], and restart it"
        ));
    }
    Ok(())
}
