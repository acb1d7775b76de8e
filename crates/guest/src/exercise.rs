//! The self-tests' workload: small steps, given as arguments, with one line of result each.
//! It only acts and reports. What the results mean is decided outside the sandbox.

use std::{
    fmt,
    fs::{self, File},
    io::{self, ErrorKind, Read, Write},
    net::{SocketAddr, TcpStream, UdpSocket},
    sync::atomic::{AtomicU8, Ordering},
    time::{Duration, Instant},
};

use super::sys;

/// The first argument, which makes the helper do this and not act as init.
pub const ARGUMENT: &str = "exercise";
const PATIENCE: Duration = Duration::from_secs(3);
const SIGSTOP: i32 = 19;

static COUNTER: AtomicU8 = AtomicU8::new(0);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Step {
    /// Writes to this many more bytes of memory, and keeps them.
    Touch(usize),
    /// Writes up to this many bytes to a file, then removes it.
    Fill(String, usize),
    /// Creates up to this many empty files in a new directory.
    Create(String, usize),
    /// Appends 1, 2 and 3 to a new file through two names in turn, and replies with what the first then holds.
    Link(String),
    Write(String, Vec<u8>),
    /// Replies with the start of a file.
    Read(String),
    Remove(String),
    /// Adds one to a counter in memory, and replies with that.
    Count,
    /// Waits for SIGCONT.
    Stop,
    /// Sends these bytes, and takes the first that come back.
    Tcp(SocketAddr, Vec<u8>),
    Udp(SocketAddr, Vec<u8>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome {
    Done,
    /// ENOSPC, after this many bytes or files.
    Full(usize),
    Reply(Vec<u8>),
    Absent,
    /// Rejected, or closed without a reply.
    Refused,
    TimedOut,
    Error(String),
}

/// Reports each step as it ends. Stops after a time-out, so that a dead network costs only one.
pub fn perform(steps: &[String], mut report: impl FnMut(Outcome)) {
    for step in steps {
        let outcome = Step::parse(step)
            .map_or_else(|| Outcome::Error(format!("bad step {step:?}")), |step| step.perform());
        let timed_out = outcome == Outcome::TimedOut;
        report(outcome);
        if timed_out {
            return;
        }
    }
}

impl Step {
    fn parse(text: &str) -> Option<Self> {
        Some(match text.split(' ').collect::<Vec<_>>()[..] {
            ["touch", bytes] => Self::Touch(bytes.parse().ok()?),
            ["fill", path, bytes] => Self::Fill(path.into(), bytes.parse().ok()?),
            ["create", path, count] => Self::Create(path.into(), count.parse().ok()?),
            ["link", path] => Self::Link(path.into()),
            ["write", path, bytes] => Self::Write(path.into(), unhex(bytes)?),
            ["read", path] => Self::Read(path.into()),
            ["remove", path] => Self::Remove(path.into()),
            ["count"] => Self::Count,
            ["stop"] => Self::Stop,
            ["tcp", to, bytes] => Self::Tcp(to.parse().ok()?, unhex(bytes)?),
            ["udp", to, bytes] => Self::Udp(to.parse().ok()?, unhex(bytes)?),
            _ => return None,
        })
    }

    fn perform(&self) -> Outcome {
        let mut progress = 0;
        let mut reply = vec![0; 2048];
        let result = match self {
            Self::Touch(bytes) => {
                std::hint::black_box(vec![0xa5_u8; *bytes].leak());
                Ok(None)
            }
            Self::Fill(path, bytes) => fill(path, *bytes, &mut progress).map(|()| None),
            Self::Create(dir, count) => fs::create_dir(dir)
                .and_then(|()| {
                    (0..*count).try_for_each(|n| File::create(format!("{dir}/{n}")).map(|_| progress += 1))
                })
                .map(|()| None),
            Self::Link(path) => write_through_links(path, &mut reply).map(Some),
            Self::Write(path, bytes) => fs::write(path, bytes).map(|()| None),
            Self::Read(path) => File::open(path).and_then(|mut file| file.read(&mut reply)).map(Some),
            Self::Remove(path) => fs::remove_file(path).map(|()| None),
            Self::Count => return Outcome::Reply(vec![COUNTER.fetch_add(1, Ordering::SeqCst) + 1]),
            Self::Stop => {
                sys::send_signal(std::process::id().cast_signed(), SIGSTOP);
                Ok(None)
            }
            Self::Tcp(to, bytes) => TcpStream::connect_timeout(to, PATIENCE).and_then(|mut stream| {
                stream.set_read_timeout(Some(PATIENCE))?;
                stream.write_all(bytes)?;
                stream.read(&mut reply).map(Some)
            }),
            Self::Udp(to, bytes) => exchange_datagram(*to, bytes, &mut reply).map(Some),
        };
        match result {
            Ok(None) => Outcome::Done,
            Ok(Some(0)) => Outcome::Refused,
            Ok(Some(length)) => Outcome::Reply(reply[..length].to_vec()),
            Err(error) => match error.kind() {
                ErrorKind::StorageFull => Outcome::Full(progress),
                ErrorKind::NotFound => Outcome::Absent,
                ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset => Outcome::Refused,
                ErrorKind::TimedOut | ErrorKind::WouldBlock => Outcome::TimedOut,
                _ => Outcome::Error(error.to_string()),
            },
        }
    }
}

fn exchange_datagram(to: SocketAddr, bytes: &[u8], reply: &mut [u8]) -> io::Result<usize> {
    let (socket, started) =
        (UdpSocket::bind(if to.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?, Instant::now());
    // In gVisor a rejection does not wake a blocked receive; only the next call reports it.
    socket.set_read_timeout(Some(Duration::from_millis(10)))?;
    socket.connect(to)?;
    socket.send(bytes)?;
    loop {
        match socket.recv(reply) {
            Err(error) if error.kind() == ErrorKind::WouldBlock && started.elapsed() < PATIENCE => {}
            result => return result,
        }
    }
}

fn write_through_links(first: &str, reply: &mut [u8]) -> io::Result<usize> {
    let second = &format!("{first}.link");
    let append = |path: &str, byte| File::options().append(true).create(true).open(path)?.write_all(&[byte]);
    append(first, b'1')?;
    fs::hard_link(first, second)?;
    // gVisor learns a name's size when it first looks the name up.
    fs::metadata(second)?;
    append(first, b'2').and_then(|()| append(second, b'3'))?;
    let length = File::open(first)?.read(reply)?;
    fs::remove_file(first).and(fs::remove_file(second)).map(|()| length)
}

fn fill(path: &str, bytes: usize, written: &mut usize) -> io::Result<()> {
    let block = vec![0xa5; 64 << 10];
    let mut file = File::create(path)?;
    let mut result = Ok(());
    while *written < bytes && result.is_ok() {
        result = match file.write(&block) {
            Ok(0) => Err(ErrorKind::WriteZero.into()),
            other => other.map(|length| *written += length),
        };
    }
    // Truncating gives the space back at once; gVisor may keep a removed file open for a while.
    file.set_len(0).and(fs::remove_file(path)).and(result)
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Touch(bytes) => write!(f, "touch {bytes}"),
            Self::Fill(path, bytes) => write!(f, "fill {path} {bytes}"),
            Self::Create(path, count) => write!(f, "create {path} {count}"),
            Self::Link(path) => write!(f, "link {path}"),
            Self::Write(path, bytes) => write!(f, "write {path} {}", hex(bytes)),
            Self::Read(path) => write!(f, "read {path}"),
            Self::Remove(path) => write!(f, "remove {path}"),
            Self::Count => f.write_str("count"),
            Self::Stop => f.write_str("stop"),
            Self::Tcp(to, bytes) => write!(f, "tcp {to} {}", hex(bytes)),
            Self::Udp(to, bytes) => write!(f, "udp {to} {}", hex(bytes)),
        }
    }
}

impl Outcome {
    pub fn parse(line: &str) -> Self {
        let parsed = match line.split_once(' ').unwrap_or((line, "")) {
            ("done", "") => Some(Self::Done),
            ("full", count) => count.parse().ok().map(Self::Full),
            ("reply", bytes) => unhex(bytes).map(Self::Reply),
            ("absent", "") => Some(Self::Absent),
            ("refused", "") => Some(Self::Refused),
            ("timeout", "") => Some(Self::TimedOut),
            ("error", cause) => Some(Self::Error(cause.into())),
            _ => None,
        };
        parsed.unwrap_or_else(|| Self::Error(line.into()))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Done => f.write_str("done"),
            Self::Full(count) => write!(f, "full {count}"),
            Self::Reply(bytes) => write!(f, "reply {}", hex(bytes)),
            Self::Absent => f.write_str("absent"),
            Self::Refused => f.write_str("refused"),
            Self::TimedOut => f.write_str("timeout"),
            Self::Error(cause) => write!(f, "error {cause}"),
        }
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn unhex(text: &str) -> Option<Vec<u8>> {
    (0..text.len()).step_by(2).map(|at| u8::from_str_radix(text.get(at..at + 2)?, 16).ok()).collect()
}
