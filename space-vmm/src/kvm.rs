//! Whether this host's KVM can run a stock kernel.

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{Kvm, VcpuExit};
use space_core::{Error, ErrorKind, Result};
use vmm_sys_util::errno;

/// `fninit; fldpi; hlt`. A KVM that emulates a guest kernel's instructions in software, as PVM
/// does, has no emulation for the second.
const PROGRAM: [u8; 5] = [0xdb, 0xe3, 0xd9, 0xeb, 0xf4];

#[repr(C, align(4096))]
struct Page([u8; 4096]);

/// The crates build for aarch64 too, where they serve as a client or a control plane.
pub(crate) fn check_processor() -> Result<()> {
    if cfg!(target_arch = "x86_64") {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Unsupported, "SPACE runs VMs on x86-64 only")
        .with_remedy("connect to a runtime on such a host"))
}

/// Runs a guest of three instructions, because a `/dev/kvm` that opens proves little.
pub(crate) fn probe() -> Result<()> {
    check_processor()?;
    let unusable = |message: &str| Error::new(ErrorKind::HostSetup, message);
    let kvm = Kvm::new().map_err(|error| {
        unusable("cannot open /dev/kvm").caused_by(error).with_remedy(match error.errno() {
            libc::EACCES | libc::EPERM => "join the group kvm, and log in again",
            _ => "turn on virtualization in the firmware, or nested virtualization for this VM",
        })
    })?;
    match run_guest(&kvm) {
        Ok(true) => Ok(()),
        Ok(false) => {
            Err(unusable("/dev/kvm has no hardware behind it and cannot run a stock kernel")
                .with_remedy("use a host with VT-x or AMD-V; PVM is not enough"))
        }
        Err(error) => Err(unusable("/dev/kvm cannot run a VM")
            .caused_by(error)
            .with_remedy("stop any other hypervisor, such as VirtualBox")),
    }
}

fn run_guest(kvm: &Kvm) -> Result<bool, errno::Error> {
    let mut page = Box::new(Page([0; 4096]));
    page.0[..PROGRAM.len()].copy_from_slice(&PROGRAM);
    let vm = kvm.create_vm()?;
    let userspace_addr = page.0.as_mut_ptr() as u64;
    let region =
        kvm_userspace_memory_region { memory_size: 4096, userspace_addr, ..Default::default() };
    // SAFETY: the page is declared before the VM, so it outlives it, and nothing else uses it.
    unsafe { vm.set_user_memory_region(region) }?;
    let mut cpu = vm.create_vcpu(0)?;
    #[cfg(target_arch = "x86_64")]
    {
        let (mut segments, mut registers) = (cpu.get_sregs()?, cpu.get_regs()?);
        (segments.cs.base, segments.cs.selector, registers.rip) = (0, 0, 0);
        cpu.set_sregs(&segments)?;
        cpu.set_regs(&registers)?;
    }
    loop {
        match cpu.run() {
            Err(error) if error.errno() == libc::EINTR => {}
            exit => return Ok(matches!(exit?, VcpuExit::Hlt)),
        }
    }
}

/// The processor that a KVM guest sees.
pub(crate) fn processor() -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let fields = info.lines().take_while(|line| !line.is_empty()).filter_map(|l| l.split_once(':'));
    let wanted = ["vendor_id", "cpu family", "model", "model name"];
    let values = fields.filter(|(name, _)| wanted.contains(&name.trim())).map(|(_, v)| v.trim());
    values.collect::<Vec<_>>().join(" ")
}
