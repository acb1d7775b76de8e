//! The shim process. Its main thread alone kills and reaps; others ask it to by setting the alarm.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{PipeReader, PipeWriter, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::PathBuf,
    sync::{Arc, Condvar, Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base::{channel, files, lock, text};
use guest::protocol::{Bytes, Message, SecretFile, Size, Workload};
use host::{clock, process};
use model::sandbox::{Exit, lease::Lease};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use rustix::{
    net::SendFlags,
    process::{Pid, Signal, WaitOptions},
};

use super::{
    BOOT_TIME, FEATURES, Features, Launch, Reply, Request, Shim, Status, Trust, VERSION,
    boot::{self, Boot},
    pump::{self, Pump},
};
use crate::{
    output::{Stream, Writer},
    output_pin::Pin,
};

/// A sandbox that is given no workload in this time has lost its agent, and is killed.
const START_TIME: Duration = Duration::from_secs(120);
/// The same for one of the warm pool. An agent that is still there boots another.
const POOLED_TIME: Duration = Duration::from_secs(3600);

const EXIT_FILE_BYTES: usize = 4096;
/// The longest that a child which has newly come to us goes unnoticed at the end.
const REAPING_PAUSE: Duration = Duration::from_millis(2);

#[derive(Default)]
struct State {
    status: Status,
    start_error: Option<String>,
    lease: Lease,
    timeout: Lease,
    has_timed_out: bool,
    is_killed: bool,
    is_restoring: bool,
    /// By the revision of the policy. There are two only during a change.
    keys: BTreeMap<u32, String>,
}

struct Shared {
    shim: Shim,
    state: Mutex<State>,
    booted: Condvar,
    /// Held for a whole exchange with the helper.
    helper: Mutex<Option<UnixStream>>,
    pump: Pump,
    /// On CLOCK_BOOTTIME, which runs through a suspend and cannot be set.
    alarm: TimerFd,
    /// The same for the timeout, which is moved apart from the lease.
    timer: TimerFd,
    /// Readable once the bundle is ready.
    bundle: (PipeReader, PipeWriter),
}

/// Standard input is the listening control socket.
pub fn run(dir: PathBuf) -> Result<()> {
    let shim = Shim(dir);
    let launch = shim.launch()?;
    process::leave_for(launch.own_cgroup.as_ref())?;
    // Its blocks are taken now, so that the exit code is kept even if the disk has filled up by then.
    let draft = shim.exit_file().with_added_extension("new");
    files::write(&draft, [b' '; EXIT_FILE_BYTES])?;
    // runsc's processes outlive the command that starts them, and so come to us.
    nix::sys::prctl::set_child_subreaper(true)?;
    let shared = Arc::new(Shared {
        state: Mutex::new(State {
            status: Status { shim_pid: own_pid(), features: Features::of(FEATURES), ..Status::default() },
            lease: Lease(launch.lease_deadline),
            ..State::default()
        }),
        shim: shim.clone(),
        booted: Condvar::new(),
        helper: Mutex::default(),
        pump: Pump::default(),
        alarm: TimerFd::new(ClockId::CLOCK_BOOTTIME, TimerFlags::TFD_CLOEXEC)?,
        timer: TimerFd::new(ClockId::CLOCK_BOOTTIME, TimerFlags::TFD_CLOEXEC)?,
        bundle: std::io::pipe()?,
    });
    launch.lease_deadline.map(|deadline| shared.kill_at(deadline)).transpose()?;

    let ((stdout, stdout_writer), (stderr, stderr_writer)) = (std::io::pipe()?, std::io::pipe()?);
    let (writer, pumping) = (Writer::new(shim.output_dir(), launch.max_output_bytes), shared.clone());
    let pin = Pin::open(&shim.0)?;
    let pump = thread::Builder::new().spawn(move || {
        pumping.pump.run(vec![(Stream::Stdout, stdout), (Stream::Stderr, stderr)], writer, &pin)
    })?;
    let (listener, serving) = (channel::inherited_listener()?, shared.clone());
    thread::Builder::new().spawn(move || {
        for stream in channel::connections(&listener) {
            let shared = serving.clone();
            thread::Builder::new().spawn(move || shared.serve(stream)).ok();
        }
    })?;

    let sandbox = shared.boot_and_wait(&launch, stdout_writer, stderr_writer);
    let lease_expired = lock(&shared.state).lease.has_expired(clock::uptime());
    let code = reap_all(sandbox.as_ref().ok().copied());
    shared.pump.finish();
    let preamble = crate::runsc::summary(&pump.join().unwrap_or_default());
    // A workload can end before the thread that started it has taken note.
    let _no_exchange = lock(&shared.helper);
    let state = lock(&shared.state);
    let boot_error = sandbox.err().filter(|_| !state.is_killed).map(|error| {
        if preamble.is_empty() { format!("{error:#}") } else { format!("{error:#}: {preamble}") }
    });
    let exit = Exit {
        code: code.filter(|_| state.status.started),
        boot_fault: boot_error.as_ref().and_then(|_| boot::fault(&preamble)),
        was_killed: state.is_killed,
        start_error: boot_error.or(state.start_error.clone()),
        lease_expired,
        ended_ms: Some(clock::unix_millis()),
        timed_out: state.has_timed_out,
    };
    File::options().write(true).open(&draft)?.write_all(&serde_json::to_vec(&exit)?)?;
    Ok(std::fs::rename(draft, shim.exit_file())?)
}

fn set(timer: &TimerFd, uptime: Option<Duration>) -> Result<()> {
    let Some(uptime) = uptime else { return Ok(timer.unset()?) };
    Ok(timer.set(Expiration::OneShot(uptime.into()), TimerSetTimeFlags::TFD_TIMER_ABSTIME)?)
}

fn own_pid() -> i32 {
    std::process::id().cast_signed()
}

/// Kills and reaps until no descendant is left, and returns how `sandbox` ended.
fn reap_all(sandbox: Option<Pid>) -> Option<i32> {
    let mut code = None;
    loop {
        // An unreaped child's id cannot be reused, so these are ours.
        let children: Vec<_> = process::children(own_pid()).into_iter().filter_map(Pid::from_raw).collect();
        children.iter().for_each(|child| _ = rustix::process::kill_process(*child, Signal::KILL));
        match rustix::process::wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) if Some(pid) == sandbox => {
                code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
            }
            Ok(Some(_)) => {}
            Ok(None) => match children.first().and_then(|child| process::Watch::open(*child).ok()) {
                Some(child) => _ = child.wait(REAPING_PAUSE),
                None => thread::sleep(REAPING_PAUSE),
            },
            Err(_) => return code,
        }
    }
}

impl Shared {
    /// Returns the sandbox's process once it has ended, or is to be killed.
    fn boot_and_wait(&self, launch: &Launch, stdout: PipeWriter, stderr: PipeWriter) -> Result<Pid> {
        let complaints = stderr.try_clone()?;
        let told = process::first_ready(&[self.alarm.as_fd(), self.bundle.0.as_fd()], Some(START_TIME));
        ensure!(told == Some(1), "it was given up before its boot");
        let booted = Boot { shim: &self.shim, launch, alarm: self.alarm.as_fd(), began: Instant::now() }
            .run(stdout, stderr)?;
        pump::wait_until_read(complaints);
        *lock(&self.helper) = Some(booted.channel);
        {
            let status = &mut lock(&self.state).status;
            (status.sandbox_pid, status.hid_sysctls) =
                (Some(booted.sandbox_pid.as_raw_pid()), launch.hide_sysctls);
            status.features.add(booted.helper_features);
        }
        self.booted.notify_all();
        let ends = [booted.sandbox.as_fd(), self.alarm.as_fd(), self.timer.as_fd()];
        let mut end =
            process::first_ready(&ends, Some(if launch.is_pooled { POOLED_TIME } else { START_TIME }));
        if end.is_none() {
            let is_awaited = |state: &State| state.status.started || state.is_restoring;
            ensure!(is_awaited(&lock(&self.state)), "the agent never started the workload");
            end = process::first_ready(&ends, None);
        }
        // A restored workload may end before `runsc restore` has, which must be left to say that it worked.
        if end == Some(0) && lock(&self.state).is_restoring {
            drop(lock(&self.helper));
        }
        lock(&self.state).has_timed_out = end == Some(2);
        Ok(booted.sandbox_pid)
    }

    fn kill_at(&self, uptime: Duration) -> Result<()> {
        set(&self.alarm, Some(uptime))
    }

    fn set_timeout(&self, deadline: Option<Duration>) -> Result<()> {
        let mut state = lock(&self.state);
        // As for a lease, the timer is moved first.
        set(&self.timer, deadline)?;
        if state.timeout.has_expired(clock::uptime()) {
            set(&self.timer, state.timeout.0)?;
            bail!("it has reached its timeout already");
        }
        state.timeout = Lease(deadline);
        Ok(())
    }

    fn renew(&self, deadline: Duration) -> Result<()> {
        let mut state = lock(&self.state);
        let Some(before) = state.lease.0.filter(|_| !state.is_killed) else { return Ok(()) };
        // The alarm is moved first, so that it cannot go off for a lease that counts as renewed.
        self.kill_at(deadline)?;
        if state.lease.renew(deadline, clock::uptime()) { Ok(()) } else { self.kill_at(before) }
    }

    fn serve(&self, stream: UnixStream) {
        let mut watching = false;
        let answered = channel::answer(&stream, VERSION, |request, fds| {
            watching = matches!(request, Request::Watch);
            let recalled = if let Request::Recall { revision } = request { Some(revision) } else { None };
            self.obey(request, &fds)?;
            let state = lock(&self.state);
            let keys = recalled.and_then(|revision| state.keys.range(..=revision).next_back());
            Ok(Reply { status: state.status.clone(), keys: keys.map(|(_, keys)| keys.clone()) })
        });
        if watching && answered.is_ok() {
            self.pump.add_watcher(stream);
        }
    }

    fn obey(&self, request: Request, fds: &[OwnedFd]) -> Result<()> {
        match request {
            Request::Boot => Ok((&self.bundle.1).write_all(b".")?),
            Request::AwaitBoot => {
                let waited = self.booted.wait_timeout_while(lock(&self.state), 2 * BOOT_TIME, |state| {
                    state.status.sandbox_pid.is_none()
                });
                ensure!(
                    !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out(),
                    "the sandbox did not boot"
                );
                Ok(())
            }
            Request::Start { argv, env, cwd, user, has_input, terminal, secret_files, trust } => {
                let terminal = terminal.map(|(columns, rows)| Size { columns, rows });
                let secret_files = secret_files
                    .into_iter()
                    .map(|(mode, content)| SecretFile { mode, content: Bytes(content) })
                    .collect();
                self.start(Workload { argv, env, cwd, user, has_input, terminal, secret_files }, trust)
            }
            Request::Restore => self.restore(),
            Request::Signal { signal } => self.tell(&Message::Signal { signal }, &[]),
            Request::Open => self.tell(&Message::Open, fds),
            Request::Attach => self.tell(&Message::Attach, fds),
            Request::Kill => {
                lock(&self.state).is_killed = true;
                self.kill_at(clock::uptime())
            }
            Request::BeginLease { deadline } => {
                let mut state = lock(&self.state);
                ensure!(
                    state.lease.0.is_none() && !state.is_killed,
                    "it has a lease already, or is being killed"
                );
                state.lease = Lease(Some(deadline));
                self.kill_at(deadline)
            }
            Request::Renew { deadline } => self.renew(deadline),
            Request::SetTimeout { deadline } => self.set_timeout(deadline),
            Request::Hold { revision, keys, oldest } => {
                let held = &mut lock(&self.state).keys;
                held.retain(|known, _| (oldest..revision).contains(known));
                held.insert(revision, keys);
                Ok(())
            }
            Request::Watch | Request::Recall { .. } => Ok(()),
        }
    }

    /// It waits for nothing, so a helper that has stopped reading holds up no thread here.
    fn tell(&self, message: &Message, fds: &[OwnedFd]) -> Result<()> {
        let (helper, fds) = (lock(&self.helper), fds.iter().map(AsFd::as_fd).collect::<Vec<_>>());
        let channel = helper.as_ref().context("it has not booted")?;
        channel::send(channel, &message.frame()?, &fds, SendFlags::DONTWAIT)
            .context("the guest helper takes no requests")
    }

    fn restore(&self) -> Result<()> {
        let helper = lock(&self.helper);
        ensure!(helper.is_some(), "it has not booted");
        ensure!(
            !std::mem::replace(&mut lock(&self.state).is_restoring, true),
            "it has been restored already"
        );
        self.pump.hand_over_to_workload();
        let restored = self.shim.launch().and_then(|launch| boot::restore(&self.shim, &launch));
        let mut state = lock(&self.state);
        if let Err(error) = restored {
            self.kill_at(clock::uptime())?;
            bail!(state.start_error.insert(format!("{error:#}")).clone());
        }
        state.status.started = true;
        Ok(())
    }

    fn start(&self, workload: Workload, trust: Option<Trust>) -> Result<()> {
        let mut helper = lock(&self.helper);
        let channel = helper.as_mut().context("it has not booted")?;
        if lock(&self.state).status.started {
            bail!("the workload has been started already");
        }
        self.pump.hand_over_to_workload();
        trust
            .map(|Trust { authority, others }| Message::Trust { authority, others }.write(channel))
            .transpose()?;
        Message::Start { workload }.write(channel)?;
        let reply = Message::read(channel);
        let mut state = lock(&self.state);
        match reply {
            Ok(Message::Refused { cause, .. }) => {
                Err(anyhow!(state.start_error.insert(text::one_line(&cause)).clone()))
            }
            // Anything else may be the doing of a workload that is running already.
            _ => {
                state.status.started = true;
                Ok(())
            }
        }
    }
}
