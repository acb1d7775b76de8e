//! The async runtime that a command runs on.

use anyhow::Result;

/// Each kind of blocking work has a bound of its own. This is above their sum, so none waits behind another kind.
const MAX_THREADS: usize = 8192;

/// A task that died alone would leave its sandbox unwatched. The agent's successor adopts them all.
fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

pub(super) fn as_agent(command: impl Future<Output = Result<u8>>) -> Result<u8> {
    // Modes are set explicitly wherever they matter, but runsc and mkfs inherit this.
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    host::crypto::provider().install_default().ok();
    abort_on_panic();
    host::process::share_one_heap();
    drive(
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).max_blocking_threads(MAX_THREADS),
        command,
    )
}

pub(super) fn as_client(command: impl Future<Output = Result<u8>>) -> Result<u8> {
    drive(&mut tokio::runtime::Builder::new_current_thread(), command)
}

fn drive(builder: &mut tokio::runtime::Builder, command: impl Future<Output = Result<u8>>) -> Result<u8> {
    let runtime = builder.enable_all().build()?;
    let result = runtime.block_on(command);
    // A thread that is stuck on a disk or a pipe must not keep the process alive.
    runtime.shutdown_background();
    result
}

#[cfg(test)]
mod tests {
    use std::{os::unix::process::ExitStatusExt, process::Command};

    use super::*;

    /// It runs itself in a second process, which is the one that panics.
    #[test]
    fn a_panic_in_any_task_aborts_the_agent() {
        const IS_INNER: &str = "TEST_PANICS";
        if std::env::var_os(IS_INNER).is_some() {
            nix::sys::prctl::set_dumpable(false).unwrap();
            as_agent(async { Ok(tokio::spawn(async { panic!("on purpose") }).await.unwrap_or(0)) }).unwrap();
            return;
        }
        let mut inner = Command::new(std::env::current_exe().unwrap());
        let ran = inner.args(["a_panic_in_any_task", "--nocapture"]).env(IS_INNER, "1").output().unwrap();
        assert_eq!(ran.status.signal(), Some(nix::libc::SIGABRT));
        assert!(String::from_utf8_lossy(&ran.stderr).contains("on purpose"));
    }
}
