//! PID 1: starts the workload, reaps orphans, and opens the sessions.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::{OpenOptionsExt, PermissionsExt, chown},
    },
    path::Path,
    sync::{
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
};

use super::{
    command,
    launch::{self, Child},
    paths::{SECRETS, TMP_PLACEHOLDER},
    protocol::{self, Message, Workload},
    refusal::{EINVAL, Explain, Result},
    session,
    streams::{self, Outputs},
    sys,
    thread_reserve::ThreadReserve,
};

/// The argument with which the workload is made PID 1, in a namespace below the helper's.
pub const NO_INIT: &str = "no-init";

/// Someone has signalled the workload, and so is waiting for its end.
static WAS_SIGNALLED: AtomicBool = AtomicBool::new(false);

/// Standard input is the channel to the shim. Returns the code for the sandbox to exit with.
pub fn supervise(as_pid_one: bool) -> io::Result<i32> {
    let own = |stream: &dyn AsFd| stream.as_fd().try_clone_to_owned().map(File::from);
    fs::remove_dir(TMP_PLACEHOLDER).ok();
    // What most workloads have, while there is no other thread to interrupt for it.
    sys::join_groups(&[0]).ok();

    // Both threads are started before the workload, which may use up the limit on processes.
    let ((to_reaper, for_reaper), (to_relay, for_relay)) = (mpsc::channel(), mpsc::channel());
    let (sinks, (ended, end)) = ([own(&io::stdout())?, own(&io::stderr())?], io::pipe()?);
    let relay = streams::thread(move || {
        let relay =
            |outputs| Outputs::new(outputs).pump(&ended, |place, bytes| (&sinks[place]).write_all(bytes));
        for_relay.recv().map(relay)
    })?;
    let mut channel = own(&io::stdin())?;
    // One thread starts the workload and the sessions, since a namespace for children belongs to a thread.
    let control = streams::thread(move || {
        let Some(mut running) = Running::begin(&mut channel, as_pid_one)? else { return Ok(()) };
        to_relay.send(std::mem::take(&mut running.child.outputs)).ok();
        to_reaper.send((running.child.pid, running.child.terminal.is_some())).ok();
        running.obey(&channel)
    })?;

    let Ok((pid, has_terminal)) = for_reaper.recv() else {
        return control.join().unwrap_or(Ok(())).map(|()| NOT_STARTED);
    };
    loop {
        let (reaped, code) = sys::wait_for_any_child()?;
        if reaped == pid {
            streams::note_end(&end, has_terminal || code > 128 || WAS_SIGNALLED.load(Ordering::SeqCst))?;
            relay.join().ok();
            sys::kill_every_process();
            return Ok(code);
        }
    }
}

/// Returns the workload with its user and group.
fn start(workload: &Workload, as_pid_one: bool) -> Result<(Child, (u32, u32))> {
    let account = launch::account(&workload.user)?;
    let (uid, gid) = (account.uid, account.gid);
    let cwd = Path::new(&workload.cwd);
    if !cwd.is_dir() {
        fs::create_dir_all(cwd)
            .and_then(|()| chown(cwd, Some(uid), Some(gid)))
            .while_trying(format_args!("use {cwd:?} as the working directory"))?;
    }
    for (number, secret) in workload.secret_files.iter().enumerate() {
        let path = Path::new(SECRETS).join(number.to_string());
        let file = File::options().write(true).create_new(true).mode(0o400).open(&path);
        file.and_then(|mut file| file.write_all(&secret.content.0))
            .and_then(|()| fs::set_permissions(&path, PermissionsExt::from_mode(secret.mode)))
            .and_then(|()| chown(&path, Some(uid), Some(gid)))
            .on("write", &path)?;
    }
    Ok((launch::launch(workload, account, as_pid_one)?, (uid, gid)))
}

struct Running {
    workload: Workload,
    owner: (u32, u32),
    child: Child,
    /// For a client that attaches to the workload's input.
    reserve: ThreadReserve,
}

impl Running {
    /// Greets the shim, and starts what it sends. `None` if that could not be started.
    fn begin(channel: &mut File, as_pid_one: bool) -> io::Result<Option<Self>> {
        let features = protocol::feature::ALL.map(String::from).into();
        Message::Hello { version: protocol::VERSION, features }.write(channel)?;
        let Message::Start { mut workload } = Message::read(channel)? else {
            return Err(io::Error::other("the first message was not Start"));
        };
        // It goes first, so that the image and the request can overrule it.
        workload.env.splice(..0, std::env::var("HOSTNAME").map(|name| format!("HOSTNAME={name}")));
        let reserve =
            ThreadReserve::gather(2, || as_pid_one && (workload.has_input || workload.terminal.is_some()));
        match start(&workload, as_pid_one) {
            Ok((child, owner)) => {
                Message::Started.write(channel).map(|()| Some(Self { workload, owner, child, reserve }))
            }
            Err(refusal) => Message::from(refusal).write(channel).map(|()| None),
        }
    }

    fn obey(mut self, channel: &File) -> io::Result<()> {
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

    fn attach(&mut self, [mut main, mut side]: [File; 2]) -> io::Result<()> {
        let Some(input) = self.child.input.take() else {
            let cause = "its workload has no standard input, or a client has taken it".into();
            return Message::Refused { errno: EINVAL, cause }.write(&mut main);
        };
        let (pid, terminal) =
            (self.child.pid, self.child.terminal.as_ref().map(File::try_clone).transpose()?);
        let (from, is_terminal) = (main.try_clone()?, terminal.is_some());
        self.reserve.start(move || streams::feed(from, input, is_terminal))?;
        Message::Started.write(&mut main)?;
        self.reserve.start(move || drop((command::obey(&mut side, pid, terminal.as_ref()), main)))
    }
}

/// The exit code when the workload could not be started.
pub(crate) const NOT_STARTED: i32 = 125;
