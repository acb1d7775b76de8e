//! Reading the files of a sandbox that has ended. This is the one thing that the helper does on the
//! node itself, so it shuts itself into those files first, and neither writes nor runs anything.

use std::{io, os::unix::fs::chroot};

use super::{
    call,
    defaults::Defaults,
    protocol::{Call, Message},
    refusal::{EROFS, refuse},
    streams::duplicate,
};

pub const ARGUMENT: &str = "kept";

/// The working directory is the sandbox's root, and standard input is a session's first socket.
pub fn run(cwd: &str) -> io::Result<()> {
    chroot(".")?;
    let defaults = Defaults { cwd: cwd.into(), user: String::new(), owner: (0, 0) };
    let mut channel = duplicate(&io::stdin())?;
    let served = match Message::read(&mut channel)? {
        Message::Call {
            path,
            call: call @ (Call::Stat | Call::List | Call::Read | Call::Download | Call::Export { .. }),
        } => call::serve(&defaults, &mut channel, &path, call),
        _ => refuse(EROFS, "the sandbox has ended, and its kept files can only be read".into()),
    };
    served.map_or_else(Message::from, |()| Message::Done).write(&mut channel)
}
