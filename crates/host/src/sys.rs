//! The agent's `unsafe` code: calls for which no safe wrapper exists.
#![allow(unsafe_code)]

use std::{
    fs::File,
    io,
    os::{fd::AsRawFd, unix::process::CommandExt},
    process::Command,
};

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use nix::{errno::Errno, libc};

/// `struct loop_config` of `<linux/loop.h>`, with the fields that stay zero as padding.
#[repr(C)]
struct LoopConfig {
    fd: u32,
    block_size: u32,
    before_flags: [u32; 13],
    flags: u32,
    after_flags: [u64; 30],
}

const _: () = assert!(size_of::<LoopConfig>() == 304 && std::mem::offset_of!(LoopConfig, flags) == 60);

nix::ioctl_none_bad!(loop_ctl_get_free, 0x4C82);
nix::ioctl_none_bad!(loop_clear, 0x4C01);
nix::ioctl_write_ptr_bad!(loop_configure, 0x4C0A, LoopConfig);

pub fn free_loop_device(control: &File) -> Result<i32, Errno> {
    // SAFETY: this request takes no argument, so the kernel touches none of our memory.
    unsafe { loop_ctl_get_free(control.as_raw_fd()) }
}

pub fn clear_loop_device(device: &File) -> Result<(), Errno> {
    // SAFETY: this request takes no argument, so the kernel touches none of our memory.
    unsafe { loop_clear(device.as_raw_fd()) }.map(drop)
}

/// Binds `backing` to a loop device, which frees itself when its last user goes.
pub fn configure_loop_device(device: &File, backing: &File) -> Result<(), Errno> {
    const AUTOCLEAR: u32 = 4;
    /// Without it, each page would be cached twice.
    const DIRECT_IO: u32 = 16;
    let config = LoopConfig {
        fd: backing.as_raw_fd().cast_unsigned(),
        block_size: 4096,
        before_flags: [0; 13],
        flags: AUTOCLEAR | DIRECT_IO,
        after_flags: [0; 30],
    };
    // SAFETY: the kernel only reads, and reads exactly 304 bytes: the size asserted above.
    unsafe { loop_configure(device.as_raw_fd(), &raw const config) }.map(drop)
}

/// Makes the child start a session of its own and, before it runs any code, join the cgroup
/// whose `cgroup.procs` is given. Moving it afterwards would leave its first pages uncharged.
pub fn detach_child(command: &mut Command, cgroup_procs: Option<File>) {
    let between_fork_and_exec = move || -> io::Result<()> {
        rustix::process::setsid()?;
        if let Some(procs) = &cgroup_procs {
            rustix::io::write(procs, b"0")?;
        }
        Ok(())
    };
    // SAFETY: another thread may have held the allocator's lock at the fork. The closure makes
    // two bare system calls and neither allocates nor locks.
    unsafe { command.pre_exec(between_fork_and_exec) };
}

/// Makes the kernel kill the child when the thread that spawns it ends.
pub fn tie_child(command: &mut Command) {
    let parent = rustix::process::getpid();
    let between_fork_and_exec = move || -> io::Result<()> {
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
        // No signal comes for a parent that died before that call.
        if rustix::process::getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::Other.into()) }
    };
    // SAFETY: as for `detach_child`: two bare system calls, and an error that is a plain number.
    unsafe { command.pre_exec(between_fork_and_exec) };
}

/// Makes the child's allocations fail past `bytes` in all.
pub fn limit_child_memory(command: &mut Command, bytes: u64) {
    let between_fork_and_exec = move || -> io::Result<()> {
        let limit = rustix::process::Rlimit { current: Some(bytes), maximum: Some(bytes) };
        Ok(rustix::process::setrlimit(rustix::process::Resource::Data, limit)?)
    };
    // SAFETY: as for `detach_child`: one bare system call.
    unsafe { command.pre_exec(between_fork_and_exec) };
}

/// Makes the child and its descendants fail to register for private memory barriers, as they would on a
/// kernel that has none. It is no protection, so the child runs even if this cannot be set.
pub fn refuse_barrier_registration(command: &mut Command) {
    const LOAD: u16 = 0x20;
    const SKIP_UNLESS_EQUAL: u16 = 0x15;
    const RETURN: u16 = 0x06;
    /// Offsets in `struct seccomp_data`. The second is that of the low half, on a little-endian machine.
    const NUMBER: u32 = 0;
    const FIRST_ARGUMENT: u32 = 16;
    const REGISTER_PRIVATE_EXPEDITED: u32 = 1 << 4;
    let step = |code, k, skip| libc::sock_filter { code, jt: 0, jf: skip, k };
    let mut filter = [
        step(LOAD, NUMBER, 0),
        step(SKIP_UNLESS_EQUAL, libc::SYS_membarrier.try_into().unwrap_or(u32::MAX), 3),
        step(LOAD, FIRST_ARGUMENT, 0),
        step(SKIP_UNLESS_EQUAL, REGISTER_PRIVATE_EXPEDITED, 1),
        step(RETURN, libc::SECCOMP_RET_ERRNO | libc::EINVAL.cast_unsigned(), 0),
        step(RETURN, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let between_fork_and_exec = move || -> io::Result<()> {
        let len = filter.len().try_into().unwrap_or(0);
        let program = libc::sock_fprog { len, filter: filter.as_mut_ptr() };
        let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
        // SAFETY: the kernel only reads `program`, and at most the steps that `filter` has. Both outlive the call.
        unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) };
        Ok(())
    };
    // SAFETY: as for `detach_child`: one bare system call.
    unsafe { command.pre_exec(between_fork_and_exec) };
}

/// Gives `vm` 64 KiB at guest address zero, starting with `code`. That is whole pages on every kernel.
pub fn load_guest_page(vm: &VmFd, code: &[u8]) -> Result<(), kvm_ioctls::Error> {
    #[repr(align(65536))]
    struct Page([u8; 65536]);

    let page = Box::leak(Box::new(Page([0; 65536])));
    page.0.iter_mut().zip(code).for_each(|(byte, code)| *byte = *code);
    let region = kvm_userspace_memory_region {
        memory_size: page.0.len() as u64,
        userspace_addr: page.0.as_mut_ptr() as u64,
        ..Default::default()
    };
    // SAFETY: the guest may write this memory for as long as the VM lives. The page is leaked
    // and its only reference ends here, so Rust never frees, reuses or reads it.
    unsafe { vm.set_user_memory_region(region) }
}

/// Has all threads allocate from one heap. glibc would keep up to eight for each core, and each stays as large as it has ever been.
pub fn share_one_heap() {
    // SAFETY: this takes two integers, and changes a setting of the allocator under that one's own lock.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}
