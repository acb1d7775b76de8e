//! Copying a program's output out, and its input in.

use std::{
    fs::File,
    io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write},
    os::fd::{AsFd, BorrowedFd},
    process::{Command, Stdio},
    thread::{Builder, JoinHandle},
    time::{Duration, Instant},
};

use super::{
    protocol::{CHUNK_BYTES, Message},
    sys,
};

/// How long output is waited for after a program's end. It is what `docker exec` allows.
const LINGER: Duration = Duration::from_secs(2);
/// The same where someone is waiting for the end: at a terminal, or after a signal.
const BRIEF_LINGER: Duration = Duration::from_millis(100);
/// Delivered after the end however slowly it is taken. A few pipes in a row hold no more.
const LATE_BYTES: usize = 4 << 20;
/// The first argument of a process that reads its standard input and output to their ends.
pub const DISCARD: &str = "discard";
/// Ctrl-D.
const END_OF_FILE: u8 = 4;

pub fn thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> io::Result<JoinHandle<T>> {
    Builder::new().stack_size(128 << 10).spawn(work)
}

/// One of this process's standard streams, without its buffer.
pub fn duplicate(stream: &dyn AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

/// Tells [`Outputs::pump`] that the program has ended.
pub fn note_end(mut end: &PipeWriter, is_awaited: bool) -> io::Result<()> {
    end.write_all(&[u8::from(is_awaited)])
}

/// Each with its place in the list that it came from.
pub struct Outputs(Vec<(usize, File)>);

impl Outputs {
    pub fn new(files: Vec<File>) -> Self {
        Self(files.into_iter().enumerate().collect())
    }

    /// Passes on all that comes until [`note_end`] has been called, and then until the pipes close. A
    /// `tee` may still have output to pass on, but a process in the background may keep them open for ever.
    pub fn pump(
        &mut self,
        mut ended: &PipeReader,
        mut sink: impl FnMut(usize, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut buffer = vec![0; CHUNK_BYTES];
        loop {
            let waiting: Vec<_> = self.descriptors().chain([ended.as_fd()]).collect();
            let ready = sys::readable(&waiting, None)?;
            if ready.last() == Some(&true) {
                break;
            }
            self.pass_on(&ready, &mut buffer, &mut sink)?;
        }
        let mut is_brief = [0];
        ended.read_exact(&mut is_brief)?;
        let linger = if is_brief == [0] { LINGER } else { BRIEF_LINGER };
        let (began, mut waited, mut passed) = (Instant::now(), Duration::ZERO, 0);
        // The time that a slow reader takes counts only against a process that writes on and on.
        while !self.0.is_empty() && (passed < LATE_BYTES || began.elapsed() < linger) {
            let asked = Instant::now();
            let ready =
                sys::readable(&self.descriptors().collect::<Vec<_>>(), Some(linger.saturating_sub(waited)))?;
            waited += asked.elapsed();
            if !ready.contains(&true) {
                break;
            }
            passed += self.pass_on(&ready, &mut buffer, &mut sink)?;
        }
        Ok(())
    }

    fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.0.iter().map(|(_, file)| file.as_fd())
    }

    /// Reads once from each that is `ready`, and returns how much that was.
    fn pass_on(
        &mut self,
        ready: &[bool],
        buffer: &mut [u8],
        mut sink: impl FnMut(usize, &[u8]) -> io::Result<()>,
    ) -> io::Result<usize> {
        let mut passed = 0;
        for at in (0..self.0.len()).rev().filter(|at| ready[*at]) {
            match read(&self.0[at].1, buffer) {
                Some(length) => {
                    sink(self.0[at].0, &buffer[..length])?;
                    passed += length;
                }
                None => drop(self.0.remove(at)),
            }
        }
        Ok(passed)
    }

    /// Has another process discard the rest. This one holds its session's sockets, which gVisor cannot checkpoint.
    pub fn leave(self) -> io::Result<()> {
        let stream = |at: usize| {
            self.0.get(at).map_or(Ok(Stdio::null()), |(_, file)| file.try_clone().map(Stdio::from))
        };
        let is_left = self.0.is_empty()
            || Command::new("/proc/self/exe")
                .arg(DISCARD)
                .stdin(stream(0)?)
                .stdout(stream(1)?)
                .spawn()
                .is_ok();
        if is_left { Ok(()) } else { self.discard() }
    }

    /// Reads until the pipes close, so that a process in the background gets no SIGPIPE.
    pub fn discard(mut self) -> io::Result<()> {
        let mut buffer = vec![0; CHUNK_BYTES];
        while !self.0.is_empty() {
            let ready = sys::readable(&self.descriptors().collect::<Vec<_>>(), None)?;
            self.pass_on(&ready, &mut buffer, |_, _| Ok(()))?;
        }
        Ok(())
    }
}

/// The process for [`DISCARD`].
pub fn discard_standard_streams() -> io::Result<()> {
    Outputs::new(vec![duplicate(&io::stdin())?, duplicate(&io::stdout())?]).discard()
}

/// `None` at the end.
fn read(mut file: &File, buffer: &mut [u8]) -> Option<usize> {
    loop {
        match file.read(buffer) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            result => return result.ok().filter(|length| *length > 0),
        }
    }
}

/// Copies a client's input. What the program does not take any more is dropped.
pub fn feed(mut from: impl Read, mut to: File, is_terminal: bool) {
    let mut is_in_a_line = false;
    loop {
        match Message::read(&mut from) {
            Ok(Message::Data { bytes }) => {
                is_in_a_line = bytes.0.last().map_or(is_in_a_line, |last| !b"\r\n".contains(last));
                to.write_all(&bytes.0).ok();
            }
            // A terminal cannot be closed for writing only. In a line, the first Ctrl-D just ends that.
            Ok(Message::Done) if is_terminal => {
                return drop(to.write_all(&[END_OF_FILE; 2][..1 + usize::from(is_in_a_line)]));
            }
            _ => return,
        }
    }
}
