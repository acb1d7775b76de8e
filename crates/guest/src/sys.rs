//! The helper's `unsafe` code: C library calls that the standard library does not wrap.
#![allow(unsafe_code)]

use std::{
    ffi::{CString, c_char},
    fs::File,
    io,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::{
            ffi::OsStrExt,
            fs::OpenOptionsExt,
            process::{CommandExt, ExitStatusExt},
        },
    },
    path::Path,
    process::{Command, ExitStatus},
    sync::atomic::{AtomicI32, Ordering},
    time::Duration,
};

use super::protocol::Size;

// The numbers and layouts in this file are the same on x86_64 and arm64, which are all that gVisor runs on.
const _: () = assert!(size_of::<usize>() == 8);
const TIOCSCTTY: u64 = 0x540e;
const TIOCSWINSZ: u64 = 0x5414;
const TIOCGPTPEER: u64 = 0x5441;
const TIOCGPTN: u64 = 0x8004_5430;
const TIOCSPTLCK: u64 = 0x4004_5431;

#[repr(C)]
struct PollFd {
    fd: i32,
    events: i16,
    returned: i16,
}

#[repr(C)]
struct MessageHeader<'a> {
    name: [usize; 2],
    buffers: &'a mut io::IoSliceMut<'a>,
    buffer_count: usize,
    control: &'a mut Rights,
    control_bytes: usize,
    flags: i32,
}

/// A control message with room for two descriptors.
#[repr(C)]
#[derive(Default)]
struct Rights {
    bytes: usize,
    level: i32,
    kind: i32,
    fds: [i32; 2],
}

unsafe extern "C" {
    safe fn kill(pid: i32, signal: i32) -> i32;
    safe fn seteuid(uid: u32) -> i32;
    safe fn setgid(gid: u32) -> i32;
    safe fn setuid(uid: u32) -> i32;
    safe fn waitpid(pid: i32, status: &mut i32, options: i32) -> i32;
    safe fn setsid() -> i32;
    safe fn unshare(flags: i32) -> i32;
    safe fn _exit(code: i32) -> !;
    fn fork() -> i32;
    fn signal(signal: i32, handler: extern "C" fn(i32)) -> usize;
    fn __errno_location() -> *mut i32;
    fn mkfifo(path: *const c_char, mode: u32) -> i32;
    fn mount(
        source: *const c_char,
        target: *const c_char,
        kind: *const c_char,
        flags: u64,
        data: usize,
    ) -> i32;
    fn utimensat(dir: i32, path: *const c_char, times: &[[i64; 2]; 2], flags: i32) -> i32;
    fn ioctl(fd: i32, request: u64, ...) -> i32;
    fn poll(fds: *mut PollFd, count: usize, timeout: i32) -> i32;
    fn prctl(option: i32, ...) -> i32;
    fn recvmsg(fd: i32, header: &mut MessageHeader<'_>, flags: i32) -> isize;
    fn getgroups(count: i32, groups: *mut u32) -> i32;
    fn setgroups(count: usize, groups: *const u32) -> i32;
}

fn checked(result: i32) -> io::Result<i32> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

pub fn send_signal(pid: i32, signal: i32) {
    kill(pid, signal);
}

/// All but the helper itself.
pub fn kill_every_process() {
    const SIGKILL: i32 = 9;
    kill(-1, SIGKILL);
}

/// What `make` makes belongs to `uid`.
pub fn with_effective_uid<T>(uid: u32, make: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    if uid == 0 {
        return make();
    }
    checked(seteuid(uid))?;
    let made = make();
    checked(seteuid(0)).and(made)
}

/// A change interrupts every thread, so none is made if these are its supplementary groups already.
pub fn join_groups(groups: &[u32]) -> io::Result<()> {
    let mut own = [0; 16];
    // SAFETY: the kernel writes at most the 16 entries that it is told of.
    let count = unsafe { getgroups(16, own.as_mut_ptr()) };
    if usize::try_from(count).ok().and_then(|count| own.get(..count)) == Some(groups) {
        return Ok(());
    }
    // SAFETY: the pointer is good for `len` reads.
    checked(unsafe { setgroups(groups.len(), groups.as_ptr()) }).map(drop)
}

fn retrying(mut call: impl FnMut() -> i32) -> io::Result<i32> {
    loop {
        match checked(call()) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            other => return other,
        }
    }
}

/// Returns its id, and its exit code as a shell gives it.
pub fn wait_for_any_child() -> io::Result<(i32, i32)> {
    let mut status = 0;
    let pid = retrying(|| waitpid(-1, &mut status, 0))?;
    Ok((pid, exit_code(status)))
}

fn exit_code(status: i32) -> i32 {
    let status = ExitStatus::from_raw(status);
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1)
}

/// From now on children are reaped as they end, with no thread for it, and this process exits as `pid` does.
pub fn exit_with_child(pid: i32) {
    const SIGCHLD: i32 = 17;
    const WNOHANG: i32 = 1;
    static AWAITED: AtomicI32 = AtomicI32::new(0);
    extern "C" fn reap(_: i32) {
        // SAFETY: the C library gives this thread's own errno, which the interrupted code may be about to read.
        let (errno, mut status) = (unsafe { *__errno_location() }, 0);
        while let reaped @ 1.. = waitpid(-1, &mut status, WNOHANG) {
            if reaped == AWAITED.load(Ordering::SeqCst) {
                _exit(exit_code(status));
            }
        }
        // SAFETY: as above.
        unsafe { *__errno_location() = errno };
    }
    AWAITED.store(pid, Ordering::SeqCst);
    // SAFETY: the handler makes only system calls that a handler may, and neither allocates nor locks.
    unsafe { signal(SIGCHLD, reap) };
    // It may have ended already.
    reap(SIGCHLD);
}

/// Returns zero in the child. It fails if this process has any other thread.
pub fn fork_alone() -> io::Result<i32> {
    if std::fs::read_dir("/proc/self/task")?.count() != 1 {
        return Err(io::Error::other("cannot fork beside another thread"));
    }
    // SAFETY: no other thread exists, so none can hold a lock that the child would wait for.
    checked(unsafe { fork() })
}

pub fn adopt_orphans() -> io::Result<()> {
    const PR_SET_CHILD_SUBREAPER: i32 = 36;
    // SAFETY: this option takes a number and no pointer.
    checked(unsafe { prctl(PR_SET_CHILD_SUBREAPER, 1_u64) }).map(drop)
}

/// For each, whether a read would not block. It waits up to `limit` for one to be so.
pub fn readable(fds: &[BorrowedFd<'_>], limit: Option<Duration>) -> io::Result<Vec<bool>> {
    const POLLIN: i16 = 1;
    let millis = limit.map_or(-1, |limit| limit.as_millis().try_into().unwrap_or(i32::MAX));
    let mut polled: Vec<_> =
        fds.iter().map(|fd| PollFd { fd: fd.as_raw_fd(), events: POLLIN, returned: 0 }).collect();
    // SAFETY: the kernel writes within the `len` entries of a vector that nothing else refers to.
    retrying(|| unsafe { poll(polled.as_mut_ptr(), polled.len(), millis) })?;
    Ok(polled.iter().map(|fd| fd.returned != 0).collect())
}

/// One byte from a socket, and up to two descriptors that came with it.
pub fn receive_byte(socket: &File) -> io::Result<(u8, Vec<OwnedFd>)> {
    const MSG_CMSG_CLOEXEC: i32 = 0x4000_0000;
    const SOCKET_RIGHTS: (i32, i32) = (1, 1);
    let (mut byte, mut rights) = ([0], Rights::default());
    let received = retrying(|| {
        let (buffers, control_bytes) = (&mut io::IoSliceMut::new(&mut byte), size_of::<Rights>());
        let mut header = MessageHeader {
            name: [0; 2],
            buffers,
            buffer_count: 1,
            control: &mut rights,
            control_bytes,
            flags: 0,
        };
        // SAFETY: the header is laid out as `struct msghdr`, and an `IoSliceMut` as `struct iovec`.
        // Both buffers are borrowed for the call, and are as long as the header says.
        unsafe { recvmsg(socket.as_raw_fd(), &mut header, MSG_CMSG_CLOEXEC) }.try_into().unwrap_or(-1)
    })?;
    let count = rights.bytes.saturating_sub(std::mem::offset_of!(Rights, fds)) / size_of::<i32>();
    let fds =
        rights.fds.into_iter().take(if (rights.level, rights.kind) == SOCKET_RIGHTS { count } else { 0 });
    // SAFETY: the kernel has just made these descriptors, so nothing else owns them.
    let owned = fds.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).collect();
    if received == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok((byte[0], owned)) }
}

/// A request of a terminal that reads or writes at most the eight bytes of `value`.
fn ask_terminal(terminal: &File, request: u64, mut value: [u16; 4]) -> io::Result<u32> {
    // SAFETY: each request that this file passes takes an `int` or a `struct winsize`.
    checked(unsafe { ioctl(terminal.as_raw_fd(), request, &raw mut value) })?;
    Ok(u32::from(value[0]) | u32::from(value[1]) << 16)
}

/// Its master and its slave.
pub fn open_terminal() -> io::Result<(File, File)> {
    const O_NOCTTY: i32 = 0o400;
    let open = |path: &str| File::options().read(true).write(true).custom_flags(O_NOCTTY).open(path);
    let master = open("/dev/ptmx")?;
    ask_terminal(&master, TIOCSPTLCK, [0; 4])?;
    let slave = open(&format!("/dev/pts/{}", ask_terminal(&master, TIOCGPTN, [0; 4])?))?;
    Ok((master, slave))
}

pub fn resize_terminal(master: &File, size: Size) -> io::Result<()> {
    ask_terminal(master, TIOCSWINSZ, [size.rows, size.columns, 0, 0]).map(drop)
}

/// Whether a resize makes gVisor send SIGWINCH. It has done so since June 2026, a few days before it
/// gained the request that is tried here.
pub fn signals_resizes(master: &File) -> bool {
    const O_NOCTTY_AND_O_CLOEXEC: u64 = 0o400 | 0o2_000_000;
    // SAFETY: this request takes a number and no pointer.
    let peer = checked(unsafe { ioctl(master.as_raw_fd(), TIOCGPTPEER, O_NOCTTY_AND_O_CLOEXEC) });
    // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
    peer.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).is_ok()
}

/// Makes the child lead a session whose terminal is its standard input.
pub fn take_terminal(command: &mut Command) {
    let between_fork_and_exec = || {
        checked(setsid())?;
        // SAFETY: this request takes a number and no pointer.
        checked(unsafe { ioctl(0, TIOCSCTTY, 0_u64) }).map(drop)
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(between_fork_and_exec) };
}

/// `Command` can set a user and a group, but not supplementary groups.
pub fn run_as(command: &mut Command, uid: u32, gid: u32, groups: Vec<u32>) {
    let between_fork_and_exec = move || {
        // SAFETY: the closure owns `groups`, so the pointer is good for `len` reads.
        checked(unsafe { setgroups(groups.len(), groups.as_ptr()) })?;
        checked(setgid(gid))?;
        checked(setuid(uid)).map(drop)
    };
    // SAFETY: the closure allocates nothing. The one lock that its calls take is the C library's
    // list of threads, which `fork` itself resets in the child.
    unsafe { command.pre_exec(between_fork_and_exec) };
}

pub fn make_fifo(path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the string ends in a NUL, and outlives the call.
    checked(unsafe { mkfifo(path.as_ptr(), 0o600) }).map(drop)
}

/// Of a link itself, and without opening anything.
pub fn set_modified(path: &Path, mtime_ns: i64) -> io::Result<()> {
    const AT_FDCWD: i32 = -100;
    const AT_SYMLINK_NOFOLLOW: i32 = 0x100;
    const NANOS: i64 = 1_000_000_000;
    let (path, time) = (
        CString::new(path.as_os_str().as_bytes())?,
        [mtime_ns.div_euclid(NANOS), mtime_ns.rem_euclid(NANOS)],
    );
    // SAFETY: the string ends in a NUL and outlives the call, and a `struct timespec` is two 64-bit numbers.
    checked(unsafe { utimensat(AT_FDCWD, path.as_ptr(), &[time; 2], AT_SYMLINK_NOFOLLOW) }).map(drop)
}

/// Makes `command` PID 1 of a new namespace, which /proc then shows. This process's later children join
/// it, and this process can have no other thread, now or later. No program that it starts has CAP_SYS_ADMIN.
pub fn make_pid_one(command: &mut Command) -> io::Result<()> {
    const CLONE_NEWPID: i32 = 0x2000_0000;
    const PR_CAPBSET_DROP: i32 = 24;
    const CAP_SYS_ADMIN: u64 = 21;
    const NOSUID_NODEV_NOEXEC: u64 = 2 | 4 | 8;
    checked(unshare(CLONE_NEWPID))?;
    // SAFETY: this option takes a number and no pointer.
    checked(unsafe { prctl(PR_CAPBSET_DROP, CAP_SYS_ADMIN) })?;
    let between_fork_and_exec = || {
        // SAFETY: the strings are static and end in a NUL, and there is no data.
        checked(unsafe {
            mount(c"proc".as_ptr(), c"/proc".as_ptr(), c"proc".as_ptr(), NOSUID_NODEV_NOEXEC, 0)
        })
        .map(drop)
    };
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(between_fork_and_exec) };
    Ok(())
}
