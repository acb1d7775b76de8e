//! Making the sandbox's programs trust its own authority.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

/// In memory, so that a read-only root can have it and a commit does not.
const BUNDLE: &str = "/dev/holdfast-ca-bundle.pem";
const VARIABLES: [&str; 10] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "DENO_CERT",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];
/// Those of Debian and Alpine, Red Hat, SUSE and LibreSSL.
const STORES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const BEGIN: &str = "\n# holdfast: this sandbox's own authority\n";
const END: &str = "# holdfast: end\n";
/// Ten times what a system's store has.
const MAX_STORE_BYTES: u64 = 4 << 20;

/// As `NAME=VALUE`, once there is a bundle.
pub fn variables() -> impl Iterator<Item = String> {
    let names = if Path::new(BUNDLE).exists() { &VARIABLES[..] } else { &[] };
    names.iter().map(|name| format!("{name}={BUNDLE}"))
}

/// Without any earlier authority of a sandbox's.
fn read(path: &Path) -> Option<String> {
    path.metadata().ok().filter(|found| found.is_file() && found.len() <= MAX_STORE_BYTES)?;
    let mut text = String::new();
    File::open(path).ok()?.take(MAX_STORE_BYTES).read_to_string(&mut text).ok()?;
    let parts =
        text.split_once(BEGIN).and_then(|(before, rest)| Some([before, rest.split_once(END)?.1].concat()));
    Some(parts.unwrap_or(text))
}

fn replace(path: &Path, certificates: &str, authority: &str) -> io::Result<()> {
    let draft = path.with_extension("holdfast");
    fs::write(&draft, [certificates, BEGIN, authority, END].concat())
        .and_then(|()| fs::set_permissions(&draft, PermissionsExt::from_mode(0o644)))
        .and_then(|()| fs::rename(&draft, path))
        .inspect_err(|_| drop(fs::remove_file(&draft)))
}

/// `variable` reads the workload's environment. What that names as authorities stays trusted.
pub fn install(authority: &str, others: &str, variable: impl Fn(&str) -> Option<String>) -> io::Result<()> {
    let real = |path: &str| fs::canonicalize(path).ok();
    let stores: BTreeSet<PathBuf> = STORES.into_iter().filter_map(real).collect();
    let mut system = None;
    for (path, certificates) in stores.iter().filter_map(|path| Some((path, read(path)?))) {
        // A root that is read-only or full still has the bundle.
        replace(path, &certificates, authority).ok();
        system.get_or_insert(certificates);
    }
    let bundle = read(BUNDLE.as_ref()).unwrap_or_else(|| {
        let named: BTreeSet<_> = VARIABLES.into_iter().filter_map(|name| real(&variable(name)?)).collect();
        let named = named.difference(&stores).filter_map(|path| read(path));
        named.chain([system.unwrap_or_else(|| others.into())]).collect::<Vec<_>>().join("\n")
    });
    replace(BUNDLE.as_ref(), &bundle, authority)
}
