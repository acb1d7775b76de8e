//! The sandbox's own workload: what is prepared for it, and the shim's requests while it runs.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::{OpenOptionsExt, PermissionsExt, chown},
    },
    path::Path,
    process::{Command, ExitStatus, Stdio},
    sync::atomic::{AtomicBool, Ordering},
    thread::JoinHandle,
};

use super::{
    command,
    launch::{self, Child},
    paths::SECRETS,
    protocol::{self, Message, Workload},
    refusal::{EINVAL, Explain, Result},
    session, streams, sys, trust,
    user::Account,
};

/// The exit code when the workload could not be started.
pub const NOT_STARTED: i32 = 125;
/// The first argument of a process that passes a client's input on.
pub const ATTACH: &str = "attach";

/// Someone has signalled the workload, and so is waiting for its end.
pub static WAS_SIGNALLED: AtomicBool = AtomicBool::new(false);

/// Tells the shim that the sandbox has booted, and waits for the workload.
pub fn greet(channel: &mut File) -> io::Result<Workload> {
    let features = protocol::feature::ALL.map(String::from).into();
    Message::Hello { version: protocol::VERSION, features }.write(channel)?;
    let mut first = Message::read(channel)?;
    if matches!(first, Message::Rehearse) {
        rehearse().ok();
        first = Message::read(channel)?;
    }
    let (trusted, start) = match first {
        Message::Trust { authority, others } => (Some((authority, others)), Message::read(channel)?),
        start => (None, start),
    };
    let Message::Start { mut workload } = start else {
        return Err(io::Error::other("the first message was not Start"));
    };
    if let Some((authority, others)) = trusted {
        let variable = |name: &str| {
            workload.env.iter().find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
        };
        trust::install(&authority, &others, variable)?;
        workload.env.extend(trust::variables());
    }
    // It goes first, so that the image and the request can overrule it.
    workload.env.splice(..0, std::env::var("HOSTNAME").map(|name| format!("HOSTNAME={name}")));
    Ok(workload)
}

/// Runs a program that does nothing. gVisor takes several milliseconds to make an address space, and keeps it for the next.
fn rehearse() -> io::Result<ExitStatus> {
    Command::new("/proc/self/exe").arg(streams::DISCARD).stdin(Stdio::null()).stdout(Stdio::null()).status()
}

/// A refusal goes to the shim.
pub fn unless_refused<T>(outcome: Result<T>, channel: &mut File) -> io::Result<Option<T>> {
    outcome.map(Some).or_else(|refusal| Message::from(refusal).write(channel).map(|()| None))
}

/// Makes its working directory and its secret files, and returns whose they are.
pub fn furnish(workload: &Workload) -> Result<Account> {
    let account = launch::account(&workload.user)?;
    let give = |path: &Path| chown(path, Some(account.uid), Some(account.gid));
    let cwd = Path::new(&workload.cwd);
    if !cwd.is_dir() {
        let made = fs::create_dir_all(cwd).and_then(|()| give(cwd));
        made.while_trying(format_args!("use {cwd:?} as the working directory"))?;
    }
    for (number, secret) in workload.secret_files.iter().enumerate() {
        let path = Path::new(SECRETS).join(number.to_string());
        let file = File::options().write(true).create_new(true).mode(0o400).open(&path);
        file.and_then(|mut file| file.write_all(&secret.content.0))
            .and_then(|()| fs::set_permissions(&path, PermissionsExt::from_mode(secret.mode)))
            .and_then(|()| give(&path))
            .on("write", &path)?;
    }
    Ok(account)
}

pub struct Running {
    pub workload: Workload,
    pub owner: (u32, u32),
    pub child: Child,
    /// This process can then start no thread, and its children are in the workload's namespace.
    pub is_pid_one: bool,
}

impl Running {
    pub fn obey(mut self, channel: &File) -> io::Result<()> {
        loop {
            // Descriptors come with the first byte of their message.
            let (first, sockets) = sys::receive_byte(channel)?;
            match (Message::read(&mut [first].chain(channel))?, <[OwnedFd; 2]>::try_from(sockets)) {
                (Message::Signal { signal }, _) => {
                    WAS_SIGNALLED.store(true, Ordering::SeqCst);
                    sys::send_signal(self.child.pid, signal);
                }
                (Message::Open, Ok(sockets)) => session::open(&self.workload, self.owner, sockets),
                (Message::Attach, Ok(sockets)) => drop(self.attach(sockets.map(File::from))),
                _ => {}
            }
        }
    }

    fn attach(&mut self, [mut main, side]: [File; 2]) -> io::Result<()> {
        let Some(input) = self.child.input.take() else {
            let cause = "its workload has no standard input, or a client has taken it".into();
            return Message::Refused { errno: EINVAL, cause }.write(&mut main);
        };
        let (pid, is_terminal) = (self.child.pid, self.child.terminal.is_some());
        if self.is_pid_one {
            let mut helper = Command::new("/proc/self/exe");
            return helper
                .args([ATTACH, &is_terminal.to_string()])
                .stdin(main)
                .stdout(side)
                .stderr(input)
                .spawn()
                .map(drop);
        }
        pass_input_on([main, side, input], pid, is_terminal).map(drop)
    }
}

/// Returns the two threads that do it.
fn pass_input_on(
    [mut main, mut side, input]: [File; 3],
    pid: i32,
    is_terminal: bool,
) -> io::Result<[JoinHandle<()>; 2]> {
    let (from, terminal) = (main.try_clone()?, is_terminal.then(|| input.try_clone()).transpose()?);
    let feeding = streams::thread(move || streams::feed(from, input, is_terminal))?;
    Message::Started.write(&mut main)?;
    Ok([feeding, streams::thread(move || drop((command::obey(&mut side, pid, terminal.as_ref()), main)))?])
}

/// The process for [`ATTACH`], whose standard streams are a session's two sockets and the workload's input.
pub fn attach_to_pid_one(is_terminal: bool) -> io::Result<()> {
    let streams: [&dyn AsFd; 3] = [&io::stdin(), &io::stdout(), &io::stderr()];
    let [main, side, input] = streams.map(streams::duplicate);
    let [feeding, obeying] = pass_input_on([main?, side?, input?], 1, is_terminal)?;
    feeding.join().ok();
    // A pipe's reader sees the end of its input only when this process has gone.
    is_terminal.then(|| obeying.join().ok());
    Ok(())
}
