//! Running the programs that the agent depends on. No shell is ever involved.

use std::{
    ffi::OsStr,
    fs::File,
    io::{Read, Seek, Write},
    os::unix::process::{CommandExt, ExitStatusExt},
    path::{Path, PathBuf},
    process::{Command, ExitStatus},
    sync::LazyLock,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use base::{Fault, text::one_line};
use model::sandbox::SYSTEM_PATH;
use rustix::{
    fs::{MemfdFlags, memfd_create},
    process::{Pid, Signal, kill_process_group},
};

use crate::process::Watch;

/// For tools that take milliseconds on a healthy machine.
pub const QUICK: Duration = Duration::from_secs(20);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;

/// Where the container image keeps the programs that it brings along.
static BUNDLED: LazyLock<Option<PathBuf>> =
    LazyLock::new(|| Some(std::env::current_exe().ok()?.parent()?.with_file_name("libexec/holdfast")));

/// Looks among the bundled programs, on PATH, and then where root's programs are, since sudo and
/// launchers often trim PATH. Last come those bundled ones of which the host's own is the better.
pub fn find(name: &Path) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let of_the_host = std::env::split_paths(&path).chain(std::env::split_paths(SYSTEM_PATH));
    let dirs =
        BUNDLED.iter().cloned().chain(of_the_host).chain(BUNDLED.iter().map(|dir| dir.join("fallback")));
    dirs.filter(|dir| dir.is_absolute()).map(|dir| dir.join(name)).find(|file| file.is_file())
}

/// A command for `name`, which Debian ships in `package`.
pub fn command(name: &str, package: &str) -> Result<Command> {
    let missing =
        || Fault::new(format!("{name} is not installed"), format!("sudo apt-get install {package}"));
    Ok(bare_command(find(name.as_ref()).ok_or_else(missing)?))
}

/// A command that inherits none of the agent's environment.
pub fn bare_command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", SYSTEM_PATH);
    command
}

/// Runs to the end, and returns the status with both output streams.
pub fn capture(command: &mut Command, input: &str, limit: Duration) -> Result<(ExitStatus, String)> {
    // Memory files in place of pipes: nothing has to be drained for the child to finish.
    let mut stdin = File::from(memfd_create("input", MemfdFlags::CLOEXEC)?);
    stdin.write_all(input.as_bytes())?;
    stdin.rewind()?;
    // A dead agent's nft or mkfs must not change things behind the back of the next one.
    crate::sys::tie_child(command);
    capture_untied(command.stdin(stdin), limit)
}

/// Like [`capture`], for a program that is to go on if this process dies. The caller gives it its input.
pub fn capture_untied(command: &mut Command, limit: Duration) -> Result<(ExitStatus, String)> {
    let name = Path::new(command.get_program()).display().to_string();
    let mut output = File::from(memfd_create("output", MemfdFlags::CLOEXEC)?);
    // Its own group keeps a Ctrl-C meant for the agent from cutting it off half done.
    command.stdout(output.try_clone()?).stderr(output.try_clone()?).process_group(0);
    let mut child = command.spawn().with_context(|| format!("cannot run {name}"))?;
    let pid = Pid::from_child(&child);
    if !Watch::open(pid)?.wait(limit) {
        kill_process_group(pid, Signal::KILL).ok();
        // It may be stuck in the kernel, so it is reaped on the side.
        std::thread::spawn(move || child.wait());
        bail!("{name} did not finish within {} s", limit.as_secs());
    }
    let status = child.wait()?;
    let mut bytes = Vec::new();
    output.rewind()?;
    output.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes)?;
    Ok((status, String::from_utf8_lossy(&bytes).into_owned()))
}

#[derive(Debug, thiserror::Error)]
#[error("{} failed ({status}): {output}", program.display())]
pub struct Failed {
    program: PathBuf,
    status: ExitStatus,
    output: String,
}

impl Failed {
    pub fn is_a_crash(&self) -> bool {
        [Signal::SEGV, Signal::ABORT].iter().any(|signal| self.status.signal() == Some(signal.as_raw()))
    }
}

/// Like [`capture`], with a failure of the program as an error.
pub fn run(command: &mut Command, input: &str, limit: Duration) -> Result<String> {
    let (status, output) = capture(command, input, limit)?;
    if !status.success() {
        bail!(Failed { program: command.get_program().into(), status, output: one_line(&output) });
    }
    Ok(output)
}

/// Asks for a kernel module. The caller finds out whether that helped by trying again.
pub fn load_module(name: &str) {
    if let Err(error) =
        command("modprobe", "kmod").and_then(|mut modprobe| run(modprobe.arg(name), "", QUICK))
    {
        tracing::debug!("cannot load the {name} module: {error:#}");
    }
}

/// This very binary, even if an upgrade has replaced the file, in one of its hidden roles.
pub fn own_command(role: &str) -> Command {
    let mut command = bare_command("/proc/self/exe");
    command.arg0("holdfast").arg(role).current_dir("/");
    command
}
