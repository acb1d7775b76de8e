//! The flags of `holdfast run`, and the request that they come to.

use std::{collections::BTreeMap, ffi::OsString};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base::{encoding, quantity::parse_bytes};
use clap::Args;
use model::{
    image::Reference,
    policy::HeaderValues,
    sandbox::{
        Request, Setup,
        mounts::{HOST_PREFIX, Wanted},
    },
};

use super::{env_file, secrets::SecretFlags};
use crate::cli::{
    input::InputFlags,
    policy_flags::each,
    secret_files,
    terms::{Terms, limit},
};

// Those that `exec` has too.
#[derive(clap::Args)]
pub struct CommandFlags {
    /// Set a variable; without =VALUE, pass on this shell's
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Set the variables in this file, one NAME=VALUE to a line
    #[arg(long, value_name = "FILE")]
    env_file: Vec<String>,
    /// The working directory
    #[arg(short, long, value_name = "DIR")]
    pub workdir: Option<String>,
    /// Run as this user of the image
    #[arg(short, long, value_name = "USER[:GROUP]")]
    pub user: Option<String>,
}

impl CommandFlags {
    pub fn variables(&self) -> Result<BTreeMap<String, String>> {
        let variable = |text: &String| match text.split_once('=') {
            Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
            None => std::env::var(text).map(|value| (text.clone(), value)).ok().with_context(|| {
                format!("--env: {text} is not set here (sudo drops most variables); write {text}=VALUE")
            }),
        };
        let mut variables = BTreeMap::new();
        for file in &self.env_file {
            let text = encoding::decode(&secret_files::read("--env-file", file.as_ref())?)
                .map_err(|error| error.to_string());
            let parsed = text.and_then(|text| env_file::parse(&text, |name| std::env::var(name).ok()));
            variables.extend(parsed.map_err(|cause| anyhow!("--env-file: {file}: {cause}"))?);
        }
        variables.into_iter().map(Ok).chain(self.env.iter().map(variable)).collect()
    }
}

#[derive(clap::Args)]
#[command(
    after_help = "With no egress flag, egress is unrestricted. Exits with the workload's code, with 124 after a timeout, or with 125 if it was refused or could not start."
)]
pub struct Arguments {
    /// Print the sandbox's id once it runs, and leave it running
    #[arg(short, long)]
    pub detach: bool,
    #[command(flatten)]
    pub input: InputFlags,
    #[command(flatten)]
    flags: CommandFlags,
    /// Replace the image's ENTRYPOINT
    #[arg(long, value_name = "PROGRAM")]
    entrypoint: Option<String>,
    /// Run only on a node that has this extension capability
    #[arg(long, value_name = "NAME=VALUE")]
    require: Vec<String>,
    /// Mount another image read-only, or a directory that sandbox.allow_host_mounts allows
    #[arg(long, value_name = "PATH=IMAGE|host:DIR")]
    mount: Vec<String>,
    /// Use the node's own network, with no policy, if sandbox.allow_host_network allows it
    #[arg(long)]
    host_network: bool,
    /// Let a port of the node's loopback, or of ADDRESS, lead to a port of the sandbox. With no port of the node's, any free one is taken
    #[arg(short, long, value_name = "[ADDRESS:]PORT:PORT")]
    publish: Vec<String>,
    /// Its host name [default: its id]
    #[arg(long, value_name = "NAME")]
    hostname: Option<String>,
    /// Add a line to /etc/hosts. The egress policy must still allow the address
    #[arg(long, value_name = "NAME:ADDRESS")]
    add_host: Vec<String>,
    /// The size of /dev/shm, which counts as memory [default: 64Mi]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    shm_size: Option<String>,
    /// With --init=false, the workload is PID 1 itself
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_value_t = true, default_missing_value = "true", action = clap::ArgAction::Set)]
    init: bool,
    /// Let set-id programs such as sudo gain privileges, inside the sandbox only
    #[arg(long)]
    allow_new_privileges: bool,

    #[command(flatten)]
    pub terms: Terms,
    /// Most processes and threads, from 8 to 65536 [default: the node's, 1024]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    pids_limit: Option<u32>,
    /// Make the root read-only; /tmp is then 64 MiB of memory
    #[arg(long, conflicts_with = "keep_files", help_heading = "Limits")]
    read_only: bool,

    /// A registry reference, snapshot:NAME, template:NAME, oci:DIR[:TAG], oci-archive:FILE, docker-archive:FILE or rootfs:DIR
    pub image: String,
    /// Replaces the image's CMD. With none, a checkpoint goes on where it was
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<String>,

    #[command(flatten)]
    pub secrets: SecretFlags,
}

fn mount(text: &str) -> Result<Wanted, String> {
    let (target, image) = text.split_once('=').filter(|(target, _)| target.starts_with('/')).ok_or(
        "write PATH=IMAGE or PATH=host:DIR, where PATH is an absolute path in the sandbox; every mount is read-only",
    )?;
    let image = match image.strip_prefix(HOST_PREFIX).and_then(|dir| std::path::absolute(dir).ok()) {
        Some(dir) => format!("{HOST_PREFIX}{}", dir.display()),
        None => super::anchored(image),
    };
    Ok(Wanted { image, target: target.into() })
}

impl Arguments {
    /// A limit that slipped behind the command would silently not apply. `words` is the whole command line.
    pub fn refuse_stray_limits(&self, words: &[OsString]) -> Result<()> {
        if words.iter().rev().nth(self.command.len()).is_some_and(|before| before == "--") {
            return Ok(());
        }
        let flags = Self::augment_args(clap::Command::new("run"));
        // Not --timeout and the like, which many a command has too.
        let limits = flags
            .get_arguments()
            .filter(|flag| matches!(flag.get_help_heading(), Some("Limits" | "Egress")))
            .filter_map(clap::Arg::get_long);
        let is_given = |flag: &String| self.command.iter().any(|word| word.split('=').next() == Some(flag));
        match limits.map(|name| format!("--{name}")).find(is_given) {
            Some(flag) => bail!(
                "{flag} comes after the command, so it would not apply; put it before the image, or put -- before the command"
            ),
            None => Ok(()),
        }
    }

    pub fn request(&self) -> Result<(Request, HeaderValues)> {
        ensure!(
            !matches!(self.image.as_str(), "true" | "false"),
            "{0} is taken for the image; write --init={0}",
            self.image
        );
        let (terms, header_values) = self.terms.request()?;
        let request = Request {
            argv: self
                .entrypoint
                .iter()
                .filter(|program| !program.is_empty())
                .chain(&self.command)
                .cloned()
                .collect(),
            keep_entrypoint: self.entrypoint.is_none(),
            env: self.flags.variables()?,
            cwd: self.flags.workdir.clone().unwrap_or_default(),
            user: self.flags.user.clone().unwrap_or_default(),
            read_only: self.read_only,
            pids_limit: self.pids_limit,
            extensions: each("--require", &self.require, str::parse)?,
            host_network: self.host_network,
            mounts: each("--mount", &self.mount, mount)?,
            setup: Setup {
                hostname: self.hostname.clone(),
                hosts: each("--add-host", &self.add_host, str::parse)?,
                shm_bytes: limit("--shm-size", &self.shm_size, parse_bytes)?,
                no_init: !self.init,
                allow_new_privileges: self.allow_new_privileges,
            },
            published: each("--publish", &self.publish, str::parse)?,
            ..terms
        };
        Ok((request, header_values))
    }
}

/// `image` as the agent must be told it, which has another working directory.
pub fn anchored(image: &str) -> String {
    Reference::anchor(image, &std::env::current_dir().unwrap_or_default())
}
