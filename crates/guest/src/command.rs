//! A session that runs a command.

use std::{
    fs::{self, File},
    io,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use super::{
    codec::Bytes,
    defaults::Defaults,
    launch::{self, Child},
    protocol::{Message, Workload},
    refusal::{Explain, Result},
    streams::{self, Outputs},
    sys,
    thread_reserve::ThreadReserve,
    trust,
};

/// For its input, its signals and its end.
pub const THREADS: usize = 3;
const SIGKILL: i32 = 9;
const SIGWINCH: i32 = 28;

/// The command is the first to die, and the session must not end with it while others are left.
static KILLING: Mutex<()> = Mutex::new(());
/// What a command that has finished leaves in the background is meant to stay.
static IS_OVER: AtomicBool = AtomicBool::new(false);

fn start(mut workload: Workload, defaults: &Defaults) -> Result<Child> {
    let inherited = std::env::vars_os()
        .filter_map(|(name, value)| Some(format!("{}={}", name.to_str()?, value.to_str()?)));
    workload.env = inherited.chain(trust::variables()).chain(workload.env).collect();
    workload.cwd = defaults.cwd.join(&workload.cwd).display().to_string();
    let account = launch::account(if workload.user.is_empty() { &defaults.user } else { &workload.user })?;
    launch::launch(&workload, account)
}

/// Reports success as soon as the command runs. It then belongs to nobody, and PID 1 reaps it.
pub fn detach(workload: Workload, defaults: &Defaults, main: &mut File) -> Result<()> {
    let child = start(Workload { has_input: false, ..workload }, defaults)?;
    Message::Started.write(main).and_then(|()| Message::Exited { code: 0 }.write(main))?;
    Outputs::new(child.outputs).leave()?;
    std::process::exit(0)
}

pub fn run(
    workload: Workload,
    defaults: &Defaults,
    mut reserve: ThreadReserve,
    main: &mut File,
    mut side: File,
) -> Result<()> {
    // All that the command starts then stays below this process, where it can be found.
    sys::adopt_orphans().ok();
    let has_terminal = workload.terminal.is_some();
    let child = start(workload, defaults)?;

    let pid = child.pid;
    let attend = || -> io::Result<_> {
        let (ended, end) = io::pipe()?;
        let from = main.try_clone()?;
        child
            .input
            .map(|input| reserve.start(move || streams::feed(from, input, has_terminal)))
            .transpose()?;
        reserve.start(move || {
            obey(&mut side, pid, child.terminal.as_ref());
            if !IS_OVER.load(Ordering::SeqCst) {
                kill_all(pid);
                std::process::exit(1);
            }
        })?;
        let (report, code) = std::sync::mpsc::channel();
        reserve.start(move || {
            let mut end = Some(end);
            while let Ok((reaped, code)) = sys::wait_for_any_child() {
                if reaped == pid {
                    IS_OVER.store(true, Ordering::SeqCst);
                    report.send(code).ok();
                    end.take().map(|end| streams::note_end(&end, has_terminal || code > 128));
                }
            }
        })?;
        Ok((ended, code))
    };
    let (ended, code) = attend().inspect_err(|_| kill_all(pid)).while_trying("attend to the command")?;

    let mut outputs = Outputs::new(child.outputs);
    let relayed = Message::Started.write(main).and_then(|()| {
        outputs.pump(&ended, |place, bytes| match place {
            0 => Message::data(bytes).write(main),
            _ => Message::Stderr { bytes: Bytes(bytes.to_vec()) }.write(main),
        })
    });
    if let Err(error) = relayed {
        if !IS_OVER.load(Ordering::SeqCst) {
            kill_all(pid);
        }
        return Err(error.into());
    }
    drop(KILLING.lock());
    Message::Exited { code: code.recv().unwrap_or(1) }.write(main)?;
    if !has_terminal {
        outputs.leave()?;
    }
    std::process::exit(0)
}

/// Returns when the client has gone.
pub fn obey(side: &mut File, pid: i32, terminal: Option<&File>) {
    while let Ok(message) = Message::read(side) {
        match (message, terminal) {
            // To the whole group, but -1 would mean every other process.
            (Message::Signal { signal }, _) => sys::send_signal(if pid == 1 { pid } else { -pid }, signal),
            (Message::Kill, _) if !IS_OVER.load(Ordering::SeqCst) => kill_all(pid),
            (Message::Resize { size }, Some(terminal)) => {
                sys::resize_terminal(terminal, size).ok();
                if !sys::signals_resizes(terminal) {
                    // To the whole session, since the master is not told who is in the foreground.
                    living(|process| process.session == pid).for_each(|pid| sys::send_signal(pid, SIGWINCH));
                }
            }
            _ => {}
        }
    }
}

/// Kills a process group, and all below this process. Each child's children come to us as it dies.
fn kill_all(group: i32) {
    let _killing = KILLING.lock();
    sys::send_signal(-group, SIGKILL);
    let own = std::process::id().cast_signed();
    // Bounded, since a fork bomb may outrun it. The sandbox's limits still hold then.
    for _ in 0..1000 {
        let children: Vec<_> = living(|process| process.parent == own).collect();
        if children.is_empty() {
            return;
        }
        children.into_iter().for_each(|pid| sys::send_signal(pid, SIGKILL));
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
}

struct Process {
    parent: i32,
    session: i32,
}

fn living(is_wanted: impl Fn(Process) -> bool) -> impl Iterator<Item = i32> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(move |entry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let stat = String::from_utf8_lossy(&fs::read(entry.path().join("stat")).ok()?).into_owned();
        // The name before them may hold anything.
        let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
        let [state, parent, _group, session, ..] = fields[..] else { return None };
        let process = Process { parent: parent.parse().ok()?, session: session.parse().ok()? };
        (state != "Z" && is_wanted(process)).then_some(pid)
    })
}
