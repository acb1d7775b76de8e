//! Stands in for the three small C programs in a gVisor release's `gvisor-bin/`, which `go install`
//! cannot build. runsc, its gofer and the sentry are the real ones. The name that it is called by picks its job.

use std::{
    env,
    ffi::{CString, OsString, c_char},
    fs::File,
    io::{self, Read},
    os::{
        fd::{AsFd, FromRawFd},
        unix::{ffi::OsStringExt, process::CommandExt},
    },
    path::Path,
    process::Command,
};

/// Where runsc puts the first descriptor that it hands over.
const HANDED_OVER: i32 = 3;
/// Enough, with those that are open already, for the table to reach the 256 places that the sentry needs.
const SENTRY_DESCRIPTORS: usize = 128;

#[repr(C)]
struct PollFd {
    fd: i32,
    events: i16,
    returned: i16,
}

unsafe extern "C" {
    fn poll(fds: *mut PollFd, count: usize, timeout: i32) -> i32;
    fn umount2(target: *const c_char, flags: i32) -> i32;
}

fn main() -> io::Result<()> {
    let arguments: Vec<OsString> = env::args_os().collect();
    let name = arguments.first().and_then(|path| Path::new(path).file_name()?.to_str());
    match (name, &arguments[..]) {
        // The prewarmer gets the sentry's arguments, and the sentry as a descriptor.
        (Some("runsc-sandbox"), [name, rest @ ..]) => {
            // Once the sentry has threads, a larger table of descriptors would cost it an RCU grace period.
            let duplicate = |_| io::stderr().as_fd().try_clone_to_owned().ok();
            drop((0..SENTRY_DESCRIPTORS).map_while(duplicate).collect::<Vec<_>>());
            Err(Command::new(format!("/proc/self/fd/{HANDED_OVER}")).arg0(name).args(rest).exec())
        }
        (Some("gvisor-proc-umounter"), [_, target]) => unmount_when_told(target.clone()),
        (Some("runsc-fd-parking"), _) => outlive_the_sandbox(),
        _ => Err(io::Error::other(format!("runsc has called a sidecar in a new way: {arguments:?}"))),
    }
}

fn unmount_when_told(target: OsString) -> io::Result<()> {
    const MNT_DETACH: i32 = 2;
    // SAFETY: runsc has opened this pipe for us, and nothing else in this process refers to it.
    unsafe { File::from_raw_fd(HANDED_OVER) }.read_exact(&mut [0])?;
    let target = CString::new(target.into_vec())?;
    // SAFETY: the string ends in a NUL and outlives the call.
    if unsafe { umount2(target.as_ptr(), MNT_DETACH) } < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Keeps the inherited descriptors open until the process behind the first of them has ended.
fn outlive_the_sandbox() -> io::Result<()> {
    const POLLIN: i16 = 1;
    let mut sandbox = PollFd { fd: HANDED_OVER, events: POLLIN, returned: 0 };
    // SAFETY: the kernel writes to the one entry that it is told of, which outlives the call.
    if unsafe { poll(&raw mut sandbox, 1, -1) } < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
