//! Running a few instructions on a KVM vCPU.

use std::{
    ffi::CString,
    fs::File,
    io::ErrorKind,
    os::unix::{ffi::OsStrExt, fs::FileTypeExt},
    path::Path,
};

use base::Fault;
use kvm_ioctls::{Kvm, VcpuExit};

use crate::{sys, tool};

/// The guest adds 2 to this, and writes the sum out.
const ADDEND: u8 = 40;

/// Succeeds only if guest code ran and gave the right result. A broken hypervisor can hang
/// here, so the agent calls this in a child process.
pub fn run_guest(device: &Path) -> Result<(), Fault> {
    let name = device.display();
    if let (false, Ok(module)) = (device.exists(), cpu::module()) {
        tool::load_module(module);
    }
    let opened = File::options().read(true).write(true).open(device);
    match opened.as_ref().map_err(std::io::Error::kind) {
        Err(ErrorKind::NotFound) => {
            return Err(match cpu::module() {
                Ok(module) => Fault::new(format!("{name} is missing"), format!("sudo modprobe {module}")),
                Err(why) => Fault::new(format!("{name} is missing, and {why}"), cpu::ENABLE),
            });
        }
        Err(ErrorKind::PermissionDenied) => {
            return Err(Fault::new(
                format!("{name} exists, but opening it is forbidden"),
                format!(
                    "give the agent read and write access to {name}: check its mode, nodev mounts and device policy"
                ),
            ));
        }
        _ => {}
    }
    let unusable = |why: String| {
        Fault::new(
            format!("{name} is unusable: {why}"),
            format!("stop any other hypervisor, or {}", cpu::ENABLE),
        )
    };
    let metadata = opened.and_then(|file| file.metadata()).map_err(|error| unusable(error.to_string()))?;
    if !metadata.file_type().is_char_device() {
        return Err(Fault::new(
            format!("{name} is unusable: it is not a device"),
            "set kvm_device to KVM's device node, normally /dev/kvm",
        ));
    }
    match add_in_guest(device).map_err(unusable)? {
        sum if sum == ADDEND + 2 => Ok(()),
        sum => Err(unusable(format!("the guest worked out {ADDEND} + 2 as {sum}"))),
    }
}

fn add_in_guest(device: &Path) -> Result<u8, String> {
    let failed = |step: &'static str| move |error: kvm_ioctls::Error| format!("cannot {step}: {error}");
    let path = CString::new(device.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
    let vm = Kvm::new_with_path(path).and_then(|kvm| kvm.create_vm()).map_err(failed("create a VM"))?;
    sys::load_guest_page(&vm, cpu::CODE).map_err(failed("give the VM memory"))?;
    let mut vcpu = vm.create_vcpu(0).map_err(failed("create a vCPU"))?;
    cpu::aim_at_zero(&vm, &vcpu).map_err(failed("set the vCPU's registers"))?;
    match vcpu.run().map_err(failed("run the vCPU"))? {
        VcpuExit::IoOut(_, [sum]) | VcpuExit::MmioWrite(_, [sum]) => Ok(*sum),
        exit => Err(format!("the vCPU stopped with {exit:?} before it ran the guest's code")),
    }
}

#[cfg(target_arch = "x86_64")]
mod cpu {
    use kvm_ioctls::{Error, VcpuFd, VmFd};
    use procfs::{CpuInfo, Current};

    pub const ENABLE: &str = "turn on nested virtualization for this VM (nestedVirtualization in its capacity group), \
                              or virtualization in the firmware";
    /// `mov al, ADDEND; add al, 2; out 0x10, al`, in real mode.
    pub const CODE: &[u8] = &[0xb0, super::ADDEND, 0x04, 2, 0xe6, 0x10];

    /// The module that makes the device, or why none would.
    pub fn module() -> Result<&'static str, &'static str> {
        let cpus = CpuInfo::current().ok();
        let mut flags = cpus.iter().filter_map(|cpus| cpus.flags(0)).flatten();
        let found = flags.find_map(|flag| match flag {
            "svm" => Some("kvm_amd"),
            "vmx" => Some("kvm_intel"),
            _ => None,
        });
        found.ok_or("the CPU shows neither vmx nor svm")
    }

    pub fn aim_at_zero(_: &VmFd, vcpu: &VcpuFd) -> Result<(), Error> {
        let mut segments = vcpu.get_sregs()?;
        (segments.cs.base, segments.cs.selector) = (0, 0);
        vcpu.set_sregs(&segments)?;
        // Bit 1 of the flags is always set.
        vcpu.set_regs(&kvm_bindings::kvm_regs { rflags: 2, ..Default::default() })
    }
}

#[cfg(target_arch = "aarch64")]
mod cpu {
    use kvm_ioctls::{Error, VcpuFd, VmFd};

    pub const ENABLE: &str = "use a bare-metal machine, or a VM whose hypervisor offers nested virtualization on arm64; \
                              `sudo dmesg | grep -i -e kvm -e 'started at'` shows what the kernel found";
    /// The store is to the first address past the guest's memory, so KVM hands it to us.
    const INSTRUCTIONS: [[u8; 4]; 4] = [
        (0x5280_0000 | (super::ADDEND as u32) << 5).to_le_bytes(), // mov w0, #ADDEND
        0x1100_0800_u32.to_le_bytes(),                             // add w0, w0, #2
        0xd2a0_0021_u32.to_le_bytes(),                             // mov x1, #0x10000
        0x3900_0020_u32.to_le_bytes(),                             // strb w0, [x1]
    ];
    pub const CODE: &[u8] = INSTRUCTIONS.as_flattened();

    /// On arm64 KVM is never a module, and no CPU flag shows it.
    pub fn module() -> Result<&'static str, &'static str> {
        Err("on arm64 only a kernel that has KVM built in and was started at EL2 makes it")
    }

    /// A vCPU that has been reset is at address zero, with its MMU off.
    pub fn aim_at_zero(vm: &VmFd, vcpu: &VcpuFd) -> Result<(), Error> {
        let mut target = kvm_bindings::kvm_vcpu_init::default();
        vm.get_preferred_target(&mut target)?;
        vcpu.vcpu_init(&target)
    }
}
