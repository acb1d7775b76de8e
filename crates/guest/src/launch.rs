//! Starting a program as its user, on pipes or on a terminal.
//!
//! The pipes are gVisor's own, and the helper copies from them. The host's would not do: gVisor
//! cuts a large write to one short where Linux would block, and an unbuffered Python loses the rest.

use std::{
    fs::File,
    io,
    os::{fd::OwnedFd, unix::process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use super::{
    protocol::Workload,
    refusal::{ENOENT, ENOTDIR, Explain, Refusal, Result, refuse},
    sys,
    user::{self, Account},
};

pub struct Child {
    /// Also the id of its process group.
    pub pid: i32,
    pub input: Option<File>,
    /// stdout and stderr, or the terminal alone.
    pub outputs: Vec<File>,
    pub terminal: Option<File>,
}

pub fn account(spec: &str) -> Result<Account> {
    user::resolve(spec, &user::database("/etc/passwd"), &user::database("/etc/group"))
        .or_else(|cause| refuse(ENOENT, cause))
}

fn file(end: impl Into<OwnedFd>) -> File {
    end.into().into()
}

/// Gives `command` its streams, and returns their other ends.
fn connect(command: &mut Command, workload: &Workload) -> io::Result<Child> {
    if let Some(size) = workload.terminal {
        let (master, slave) = sys::open_terminal()?;
        sys::resize_terminal(&master, size)?;
        command.stdin(slave.try_clone()?).stdout(slave.try_clone()?).stderr(slave);
        sys::take_terminal(command);
        let (input, outputs) = (Some(master.try_clone()?), vec![master.try_clone()?]);
        return Ok(Child { pid: 0, input, outputs, terminal: Some(master) });
    }
    let ((stdout, their_stdout), (stderr, their_stderr)) = (io::pipe()?, io::pipe()?);
    let (their_stdin, stdin) = workload.has_input.then(io::pipe).transpose()?.unzip();
    let nothing =
        || File::options().read(true).write(true).open("/dev/null").map_or(Stdio::null(), Stdio::from);
    command.stdin(their_stdin.map_or_else(nothing, Stdio::from)).stdout(their_stdout).stderr(their_stderr);
    command.process_group(0);
    Ok(Child { pid: 0, input: stdin.map(file), outputs: vec![file(stdout), file(stderr)], terminal: None })
}

impl Child {
    /// What is needed to relay its output and to wait for its end. The rest stays here.
    pub fn take_outputs(&mut self) -> io::Result<Self> {
        let terminal = self.terminal.as_ref().map(File::try_clone).transpose()?;
        Ok(Self { pid: self.pid, input: None, outputs: std::mem::take(&mut self.outputs), terminal })
    }
}

/// No other thread may be making files meanwhile.
pub fn launch(workload: &Workload, account: Account) -> Result<Child> {
    match launch_without_fork(program_of(workload)?, workload, &account) {
        Some(child) => Ok(child),
        None => prepare_to_fork(workload, account)?.spawn(workload),
    }
}

fn program_of(workload: &Workload) -> Result<&str> {
    if !Path::new(&workload.cwd).is_dir() {
        return refuse(ENOTDIR, format!("the working directory {:?} does not exist", workload.cwd));
    }
    workload
        .argv
        .first()
        .map_or_else(|| refuse(ENOENT, "there is no command to run".into()), |program| Ok(program.as_str()))
}

/// A program that has its streams, and has not been started.
pub struct Prepared {
    pub command: Command,
    pub child: Child,
    pub account: Account,
}

pub fn prepare_to_fork(workload: &Workload, account: Account) -> Result<Prepared> {
    let (command, child) = prepare(program_of(workload)?.as_ref(), workload, &account)?;
    Ok(Prepared { command, child, account })
}

impl Prepared {
    pub fn spawn(self, workload: &Workload) -> Result<Child> {
        let (Self { mut command, child, account }, program) = (self, program_of(workload)?);
        sys::run_as(command.current_dir(&workload.cwd), account.uid, account.gid, account.groups);
        let spawned = match command.spawn() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let lacked = match locate(program, workload) {
                    Some(file) if Path::new(&workload.cwd).join(&file).is_file() => {
                        "it is there, but the interpreter that it names (in its #! line, or as its dynamic loader) is not"
                    }
                    _ => "the image has no such program",
                };
                refuse(ENOENT, format!("cannot run {program:?}: {lacked}"))
            }
            spawned => spawned.on("run", program.as_ref()),
        };
        let spawned = spawned.map_err(|refusal| Refusal { is_of_program: true, ..refusal })?;
        Ok(Child { pid: spawned.id().cast_signed(), ..child })
    }
}

/// As seen from the working directory. A program that is given as a path is not looked for.
fn locate(program: &str, workload: &Workload) -> Option<PathBuf> {
    if program.contains('/') {
        return Some(program.into());
    }
    let dirs = workload.env.iter().rev().find_map(|pair| pair.strip_prefix("PATH="))?;
    dirs.split(':')
        .map(|dir| Path::new(".").join(dir).join(program))
        .find(|file| Path::new(&workload.cwd).join(file).is_file())
}

fn prepare(program: &Path, workload: &Workload, account: &Account) -> Result<(Command, Child)> {
    let mut command = Command::new(program);
    // As that user, who can then open /dev/stdout again.
    let child = sys::with_effective_uid(account.uid, || connect(&mut command, workload))
        .while_trying("make the standard streams")?;
    command.args(workload.argv.iter().skip(1)).env_clear().env("HOME", &account.home);
    command.envs(workload.terminal.map(|_| ("TERM", "xterm")));
    command.envs(workload.env.iter().filter_map(|pair| pair.split_once('=')));
    Ok((command, child))
}

/// A fork costs gVisor a further address space. The standard library does without one if the child
/// only inherits, which it can if it is root's and on pipes. Whatever fails here is left to the usual
/// way, which knows about scripts with no first line, and says what is wrong.
fn launch_without_fork(program: &str, workload: &Workload, account: &Account) -> Option<Child> {
    if (account.uid, account.gid) != (0, 0) || workload.terminal.is_some() {
        return None;
    }
    sys::join_groups(&account.groups).and_then(|()| std::env::set_current_dir(&workload.cwd)).ok()?;
    let spawned = locate(program, workload).and_then(|file| {
        let (mut command, child) = prepare(&file, workload, account).ok()?;
        Some(Child { pid: command.arg0(program).spawn().ok()?.id().cast_signed(), ..child })
    });
    std::env::set_current_dir("/").ok();
    spawned
}
