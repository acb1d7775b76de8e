//! One command, file call or connection. Each has a process of its own, under the sandbox's limits, so that
//! whatever becomes of it cannot end the sandbox.

use std::{
    fs::File,
    io,
    os::fd::{AsFd, OwnedFd},
    process::{Command, Stdio},
    time::Duration,
};

use super::{
    call, command,
    defaults::Defaults,
    ports,
    protocol::{Call, Message, Workload, malformed},
    refusal::{EINVAL, Explain, Refusal, Result, refuse},
    streams::duplicate,
    sys,
    thread_reserve::ThreadReserve,
    trust,
};

pub const ARGUMENT: &str = "session";
/// For an upload whose client has gone to remove the file that it had begun.
const CLEAN_UP_TIME: Duration = Duration::from_secs(5);

/// Called in PID 1, which reaps the session as it does every orphan.
pub fn open(workload: &Workload, (uid, gid): (u32, u32), [main, side]: [OwnedFd; 2]) {
    let spawned = main.try_clone().and_then(|main| {
        let mut command = Command::new("/proc/self/exe");
        command.args([ARGUMENT, &workload.cwd, &workload.user, &uid.to_string(), &gid.to_string()]);
        command.env_clear().envs(workload.env.iter().filter_map(|pair| pair.split_once('=')));
        command.stdin(main).stdout(side).stderr(Stdio::null()).spawn()
    });
    if let Err(refusal) = spawned.while_trying("start another process in the sandbox") {
        Message::from(refusal).write(&mut File::from(main)).ok();
    }
}

/// Standard input and output are the session's two sockets.
pub fn run(arguments: &[String]) -> io::Result<()> {
    let [cwd, user, uid, gid] = arguments else { return Err(malformed()) };
    let owner = uid.parse().ok().zip(gid.parse().ok()).ok_or_else(malformed)?;
    let defaults = Defaults { cwd: cwd.into(), user: user.clone(), owner };
    let mut main = duplicate(&io::stdin())?;
    let side = duplicate(&io::stdout())?;
    serve(&defaults, &mut main, side).unwrap_or_else(Message::from).write(&mut main)
}

fn exit_with_the_client(reserve: &mut ThreadReserve, mut side: File, grace: Duration) -> Result<()> {
    let watch = move || {
        io::copy(&mut side, &mut io::sink()).ok();
        std::thread::sleep(grace);
        std::process::exit(1)
    };
    reserve.start(watch).while_trying("start a thread in the sandbox")
}

/// Returns the last message.
fn serve(defaults: &Defaults, main: &mut File, side: File) -> Result<Message> {
    // A session may be opened ahead of its call. A change of user would have to interrupt every thread.
    let is_early =
        || sys::readable(&[main.as_fd()], Some(Duration::ZERO)).is_ok_and(|ready| ready == [false]);
    let mut reserve = ThreadReserve::gather(command::THREADS, || defaults.owner == (0, 0) && is_early());
    let blaming_the_program = |ran| match ran {
        Err(Refusal { errno, cause, is_of_program: true }) => Ok(Message::CannotRun { errno, cause }),
        ran => ran.map(|()| Message::Done),
    };
    match Message::read(main) {
        Ok(Message::Start { workload }) => {
            command::run(workload, defaults, reserve, main, side).map(|()| Message::Done)
        }
        Ok(Message::Execute { workload }) => {
            blaming_the_program(command::run(workload, defaults, reserve, main, side))
        }
        Ok(Message::Detach { workload }) => {
            drop(reserve);
            blaming_the_program(command::detach(workload, defaults, main))
        }
        Ok(Message::Dial { port }) => {
            exit_with_the_client(&mut reserve, side, Duration::ZERO)?;
            ports::dial(port, reserve, main).map(|()| Message::Done)
        }
        Ok(Message::Listen { port }) => {
            exit_with_the_client(&mut reserve, side, Duration::ZERO)?;
            ports::listen(port, reserve, main).map(|()| Message::Done)
        }
        Ok(Message::Trust { authority, others }) => {
            let installed = trust::install(&authority, &others, |name| std::env::var(name).ok());
            installed.while_trying("write the bundle of authorities").map(|()| Message::Done)
        }
        Ok(Message::Call { path, call }) => {
            let grace = if matches!(call, Call::Upload { .. } | Call::Import { .. }) {
                CLEAN_UP_TIME
            } else {
                Duration::ZERO
            };
            // With no thread to spare, a call that nobody waits for just runs to its end.
            exit_with_the_client(&mut reserve, side, grace).ok();
            drop(reserve);
            call::serve(defaults, main, &path, call).map(|()| Message::Done)
        }
        _ => refuse(EINVAL, "this sandbox was started by an older holdfast, which lacks that call".into()),
    }
}
