//! The workload's stdout and stderr: pipes inside gVisor, copied to the sandbox's own.
//!
//! Those are the host's pipes, and gVisor cuts a large write to one short where Linux would block.
//! Programs that do not expect that, such as an unbuffered Python, would lose the rest.

use std::{
    fs::File,
    io::{self, ErrorKind, PipeWriter, Read, Write},
    os::fd::AsFd,
    thread::{Builder, JoinHandle},
};

use super::sys;

/// A pipe that `uid` can open again as /dev/stdout, and the thread that copies it to `to` until
/// every writer has gone.
pub fn relay(to: impl AsFd, uid: u32) -> io::Result<(PipeWriter, JoinHandle<()>)> {
    let mut to = File::from(to.as_fd().try_clone_to_owned()?);
    let (mut from, writer) = sys::with_effective_uid(uid, io::pipe)?;
    let mut buffer = vec![0; 64 << 10];
    let copy = move || {
        loop {
            match from.read(&mut buffer) {
                Ok(length @ 1..) if to.write_all(&buffer[..length]).is_ok() => {}
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                _ => return,
            }
        }
    };
    Ok((writer, Builder::new().stack_size(64 << 10).spawn(copy)?))
}
