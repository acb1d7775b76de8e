//! `holdfast support-bundle`. It needs no agent, since it matters most when there is none.
//!
//! Only what is listed here goes in. Workloads' commands, environments, output and egress logs do
//! not, nor the database, the configuration file's own text, any key or any process's environment.

use std::{
    fs::File,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result};
use base::{files, text::without_quotations};
use flate2::{Compression, write::GzEncoder};
use host::{clock, layout, mount, tool};
use model::config::Config;

use super::{check, client::Client, images, sandbox, status, terminal};

const CONTENTS: &str = "\
A holdfast support bundle. A file that could not be made says why.

status.json, check.json, images.json   As those commands print them
sandboxes.json                         `ps --all`, without the commands
config.txt                             The settings as the command read them, without the unit's variables
journal.txt, units.txt                 The units' last log lines, and their state
host.txt, mounts.txt                   The kernel, cgroups, disk, and the mounts in state_dir
network.txt, gateway.txt               Addresses, routes and firewall rules, on the host and in the gateway

It holds no workload's command, environment, output or egress log, and no key or password. It does name
this machine's addresses, its images, and the address ranges of sandboxes' policies.
";
const UNITS: [&str; 4] =
    ["holdfast.service", "holdfast-cgroup.service", "holdfast-egressd.service", "holdfast-egressd.socket"];
/// Others may be tokens that a cloud has put there.
const KERNEL_ARGUMENTS: [&str; 5] = ["cgroup_", "systemd.unified_cgroup", "swapaccount", "ipv6.", "kvm"];

#[derive(clap::Args)]
pub struct Arguments {
    /// The file to write, which must not exist [default: holdfast-support-TIME.tar.gz]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The agent's configuration file [default: /etc/holdfast/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub async fn run(arguments: Arguments) -> Result<u8> {
    node::require_root()?;
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace([':', '-'], "");
    let name = format!("holdfast-support-{time}");
    let path = arguments.output.unwrap_or_else(|| format!("{name}.tar.gz").into());
    let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
    let file = file.with_context(|| format!("cannot create {}", path.display()))?;

    let mut parts = vec![("README", Ok(CONTENTS.to_owned()))];
    parts.extend(from_the_agent().await);
    let is_answering = parts.iter().any(|(name, part)| *name == "status.json" && part.is_ok());
    if is_answering
        && Config::load(arguments.config.as_deref())
            .is_ok_and(|config| !layout::is_claimed(&config.state_dir))
    {
        terminal::complain(
            "the agent runs with other settings, so parts of this are not about it; name its file with --config",
        );
    }
    parts.extend(from_the_host(arguments.config.as_deref()));
    pack(file, &name, parts)
        .inspect_err(|_| drop(files::remove(&path)))
        .with_context(|| format!("cannot write {}", path.display()))?;
    terminal::print(&path.display().to_string()).map(|()| 0)
}

type Part = (&'static str, Result<String>);

async fn from_the_agent() -> Vec<Part> {
    fn json(value: &impl serde::Serialize) -> Result<String> {
        Ok(serde_json::to_string_pretty(value)?)
    }
    let status = status::fetch().await;
    // One that hangs is not asked three times more.
    let (Ok(_), Ok(client)) = (&status, Client::connect_now().await) else {
        return vec![("status.json", status)];
    };
    let sandboxes =
        sandbox::list(&client, true).await.map(|rows| rows.into_iter().map(sandbox::Row::without_command));
    vec![
        ("status.json", status),
        ("check.json", check::fetch(false).await.and_then(|report| json(&report))),
        ("images.json", images::list(&client).await.and_then(|rows| json(&rows))),
        ("sandboxes.json", sandboxes.and_then(|rows| json(&rows.collect::<Vec<_>>()))),
    ]
}

fn from_the_host(config_file: Option<&Path>) -> Vec<Part> {
    let config = Config::load(config_file);
    let state_dir =
        config.as_ref().map_or(model::config::DEFAULT_STATE_DIR.into(), |config| config.state_dir.clone());
    let units = UNITS.map(|unit| format!("--unit={unit}"));
    let mut journal = vec!["journalctl", "--no-pager", "--output=short-iso-precise", "--lines=4000"];
    journal.extend(units.iter().map(String::as_str));
    let properties =
        "--property=Id,LoadState,ActiveState,SubState,Result,NRestarts,StatusText,ActiveEnterTimestamp";
    let dir = state_dir.display().to_string();
    let gateway = format!("--net={dir}/network/gateway");
    let network = |prefix: &[&str]| {
        let commands: [&[&str]; 5] = [
            &["ip", "-details", "address"],
            &["ip", "route", "show", "table", "all"],
            &["ip", "rule"],
            &["ip", "neighbour"],
            &["nft", "list", "ruleset"],
        ];
        commands.map(|command| transcript(&[prefix, command].concat())).concat()
    };
    let mounts = mount::points_below(&state_dir)
        .map(|points| points.iter().map(|point| format!("{}\n", point.display())).collect());
    vec![
        // An error quotes the value that is wrong.
        (
            "config.txt",
            Ok(config.map_or_else(
                |error| without_quotations(&error.to_string()),
                |config| format!("{config:#?}"),
            )),
        ),
        (
            "journal.txt",
            Ok(transcript(&journal).lines().map(|line| without_quotations(line) + "\n").collect()),
        ),
        ("units.txt", Ok(transcript(&[&["systemctl", "show", properties], &UNITS[..]].concat()))),
        ("host.txt", Ok(host_facts(&dir))),
        ("mounts.txt", mounts),
        ("network.txt", Ok(network(&[]))),
        ("gateway.txt", Ok(network(&["nsenter", &gateway]))),
    ]
}

fn host_facts(state_dir: &str) -> String {
    let mut arguments = procfs::cmdline().unwrap_or_default();
    arguments.retain(|word| KERNEL_ARGUMENTS.iter().any(|start| word.starts_with(start)));
    let commands: [&[&str]; 6] = [
        &["uname", "-srvm"],
        &["cat", "/etc/os-release", "/proc/loadavg", "/proc/meminfo", "/sys/fs/cgroup/cgroup.controllers"],
        &["findmnt", "--target", state_dir, "--output=TARGET,FSTYPE,VFS-OPTIONS"],
        &["df", "--output=size,used,avail,itotal,iavail", "-h", state_dir],
        &["losetup"],
        &["cut", "-d", " ", "-f1", "/proc/modules"],
    ];
    format!(
        "holdfast {}\nkernel arguments of note: {}\n\n{}",
        env!("CARGO_PKG_VERSION"),
        arguments.join(" "),
        commands.map(transcript).concat()
    )
}

fn transcript(words: &[&str]) -> String {
    let run = || {
        let (program, arguments) = words.split_first()?;
        Some(tool::capture(
            tool::bare_command(tool::find(program.as_ref())?).args(arguments),
            "",
            tool::QUICK,
        ))
    };
    let output = run().map_or_else(
        || "it is not installed".into(),
        |ran| ran.map_or_else(|error| format!("{error:#}"), |(_, text)| text),
    );
    format!("$ {}\n{output}\n", words.join(" "))
}

fn pack(file: File, name: &str, parts: Vec<Part>) -> Result<()> {
    let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
    for (part, content) in parts {
        let content = content.unwrap_or_else(|error| format!("{error:#}\n"));
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(clock::unix_millis() / 1000);
        archive.append_data(&mut header, format!("{name}/{part}"), content.as_bytes())?;
    }
    Ok(archive.into_inner()?.finish().map(drop)?)
}
