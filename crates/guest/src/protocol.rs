//! What is said to the helper, and by it. A frame is a 32-bit length and one [`Message`].
//!
//! The shim has a channel to the helper for the sandbox's whole life. For each command or file
//! call, the agent passes two new sockets through it. The first carries the request, the data and
//! the replies, so the kernel gives each session its own back-pressure. The second carries what
//! must overtake data, and its end tells the helper that the client has gone.
//!
//! A new agent talks to old helpers, so messages are added and never changed, and each helper lists
//! its features. Only `Hello` may change, since it goes to a shim of the same build.

use std::io::{self, Read, Write};

pub use super::codec::Bytes;
use super::codec::{Wire, wire};

pub const VERSION: u32 = 2;
/// Above the kernel's limit on arguments and environment together, with the secrets.
const MAX_FRAME_BYTES: usize = 4 << 20;
/// The most data in one message. gVisor cuts a longer write short.
pub const CHUNK_BYTES: usize = 64 << 10;

pub const ALL_STREAMS: u64 = 0;

pub mod feature {
    /// Commands and file calls.
    pub const SESSIONS: &str = "sessions";
    pub const CANNOT_RUN: &str = "cannot-run";
    /// `Export` and `Import`.
    pub const EXACT_COPIES: &str = "exact-copies";
    pub const DETACH: &str = "detach";
    pub const TRUST: &str = "trust";
    /// `Dial` and `Listen`.
    pub const PORTS: &str = "ports";
    pub const ALL: [&str; 6] = [SESSIONS, CANNOT_RUN, EXACT_COPIES, DETACH, TRUST, PORTS];
}

wire! {
    #[derive(Copy)]
    struct Size {
        columns: u16,
        rows: u16,
    }
}

wire! {
    struct SecretFile {
        mode: u32,
        content: Bytes,
    }
}

wire! {
    /// For a command in a running sandbox, what is empty is taken from the sandbox's workload.
    #[derive(Default)]
    struct Workload {
        argv: Vec<String>,
        /// `NAME=VALUE` pairs.
        env: Vec<String>,
        cwd: String,
        user: String,
        /// Without it, standard input is empty.
        has_input: bool,
        terminal: Option<Size>,
        /// The files 0, 1… in [`super::SECRETS`].
        secret_files: Vec<SecretFile>,
    }
}

wire! {
    #[derive(Copy)]
    enum Kind {
        1 => File,
        2 => Directory,
        3 => Symlink,
        4 => Other,
        /// To an earlier entry of the same tree.
        5 => HardLink,
        /// Only in `Export` and `Import`.
        6 => Fifo,
    }
}

wire! {
    struct Entry {
        path: Bytes,
        kind: Kind,
        size: u64,
        mode: u32,
        mtime_ns: i64,
        /// Of a link.
        target: Bytes,
    }
}

wire! {
    /// The helper answers with any entries and data, and then `Done` or `Refused`.
    enum Call {
        1 => Stat,
        2 => List,
        3 => Read,
        /// Followed by data and `Done`.
        4 => Write { parents: bool },
        5 => Mkdir { parents: bool },
        6 => Remove { recursive: bool, force: bool },
        7 => Copy { to: String, recursive: bool, overwrite: bool },
        8 => Move { to: String, overwrite: bool },
        9 => Chmod { mode: u32, recursive: bool },
        10 => Touch { create: bool, mtime_ns: Option<i64> },
        /// Followed by entries, each file's with its data, and `Done`.
        11 => Upload { parents: bool, overwrite: bool },
        12 => Download,
        /// As `Download`, with owners, hard links and FIFOs. The path itself is a link unless `follow`.
        13 => Export { follow: bool },
        /// As `Upload` with `overwrite`, but it keeps owners, times and holes, and replaces no file by a directory.
        /// With `follow`, a file goes where a link that is in its place leads.
        14 => Import { follow: bool },
    }
}

wire! {
    enum Message {
        /// From the helper, once the sandbox has booted.
        1 => Hello { version: u32, features: Vec<String> },
        /// On the shim's channel, the sandbox's workload. In a session, a further command.
        2 => Start { workload: Workload },
        3 => Started,
        4 => Refused { errno: i32, cause: String },
        5 => Signal { signal: i32 },
        /// Comes with a session's two sockets.
        6 => Open,
        /// Comes with two sockets for the workload's own input and terminal size.
        7 => Attach,
        8 => Resize { size: Size },
        /// Kills the command and all that it has started.
        9 => Kill,
        /// Standard input, standard output, or a piece of a file.
        10 => Data { bytes: Bytes },
        11 => Stderr { bytes: Bytes },
        12 => Exited { code: i32 },
        13 => Call { path: String, call: Call },
        14 => Entry { entry: Entry },
        /// The end of the data, or of a call that has succeeded.
        15 => Done,
        /// In a session, as `Start`, but it may be answered with `CannotRun`. Needs [`feature::CANNOT_RUN`].
        16 => Execute { workload: Workload },
        /// A refusal whose cause is the program itself, and not its user, its directory or the sandbox.
        17 => CannotRun { errno: i32, cause: String },
        /// Of the entries that follow, in `Export` and `Import`.
        18 => Owner { uid: u32, gid: u32 },
        /// As `Execute`, but the command is left to run, and its output is dropped. Needs [`feature::DETACH`].
        19 => Detach { workload: Workload },
        /// In a session, or before `Start`. Both are PEM: the sandbox's own authority, and others for an image that has none.
        20 => Trust { authority: String, others: String },
        /// Connects to a port of the sandbox's loopback. After `Started`, each side sends data and `Done`.
        21 => Dial { port: u16 },
        /// Listens on the sandbox's loopback. After `Started`, the three below follow.
        22 => Listen { port: u16 },
        23 => Accepted { stream: u64 },
        24 => StreamData { stream: u64, bytes: Bytes },
        /// Of both directions. [`ALL_STREAMS`] ends every one.
        25 => StreamEnd { stream: u64 },
        /// From the shim of a warm sandbox, straight after `Hello`: there is time before the workload comes.
        26 => Rehearse,
    }
}

pub fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "malformed or oversized message")
}

impl Message {
    pub fn data(bytes: &[u8]) -> Self {
        Self::Data { bytes: Bytes(bytes.to_vec()) }
    }

    pub fn frame(&self) -> io::Result<Vec<u8>> {
        let mut frame = vec![0; 4];
        self.put(&mut frame);
        let length = u32::try_from(frame.len() - 4).ok().filter(|length| *length as usize <= MAX_FRAME_BYTES);
        frame[..4].copy_from_slice(&length.ok_or_else(malformed)?.to_le_bytes());
        Ok(frame)
    }

    pub fn write(&self, to: &mut impl Write) -> io::Result<()> {
        to.write_all(&self.frame()?)
    }

    /// A frame without its length.
    pub fn parse(mut body: &[u8]) -> io::Result<Self> {
        Self::take(&mut body).filter(|_| body.is_empty()).ok_or_else(malformed)
    }

    pub fn read(from: &mut impl Read) -> io::Result<Self> {
        let mut length = [0; 4];
        from.read_exact(&mut length)?;
        let length = Some(u32::from_le_bytes(length) as usize).filter(|length| *length <= MAX_FRAME_BYTES);
        let mut body = vec![0; length.ok_or_else(malformed)?];
        from.read_exact(&mut body)?;
        Self::parse(&body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn a_message_survives_whole_and_no_prefix_of_it_is_accepted(argv: Vec<String>, cwd: String, secret: Vec<u8>, cut: usize) {
            let terminal = Some(Size { columns: 80, rows: 24 });
            let workload = Workload { argv, cwd, terminal, secret_files: vec![SecretFile { mode: 0o400, content: Bytes(secret) }], ..Workload::default() };
            let message = Message::Start { workload };
            let bytes = message.frame().unwrap();
            assert_eq!(Message::read(&mut &bytes[..]).unwrap(), message);
            assert!(Message::read(&mut &bytes[..cut % bytes.len()]).is_err());
        }

        #[test]
        fn any_bytes_are_a_message_or_an_error(kind in 0..27_u8, rest: Vec<u8>) {
            if let Ok(message) = Message::parse(&[&[kind][..], &rest].concat()) {
                assert_eq!(message.frame().unwrap().len(), 5 + rest.len());
            }
        }
    }

    #[test]
    fn an_oversized_frame_is_refused_unread() {
        assert!(Message::read(&mut [255, 255, 255, 255].chain(io::repeat(0))).is_err());
    }
}
