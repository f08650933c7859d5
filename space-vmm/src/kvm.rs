//! Whether this host's KVM can run a stock kernel.

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{Kvm, VcpuExit};
use space_core::{Error, ErrorKind, IsolationInfo, Result};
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
        let mut segments = cpu.get_sregs()?;
        let mut registers = cpu.get_regs()?;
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

/// The flags in `/proc/cpuinfo` that a guest's kernel or programs look for once, and then rely on.
/// A `*` stands for any ending. The other flags describe the host's kernel and its mitigations.
const RELIED_ON: &str = "abm adx aes amx_* avx* bmi* clflushopt clwb clzero f16c fma* fsgsbase gfni \
    hle invpcid la57 movbe movdir* pcid pclmulqdq pdpe1gb pku popcnt rdpid rdrand rdseed rdtscp rtm \
    serialize sha_ni smap smep sse* ssse3 umip vaes vpclmulqdq waitpkg xsave*";

/// Notes the host's processor and its flags, on which the saved memory of a guest that runs natively depends.
pub fn describe_host_processor(info: &mut IsolationInfo) {
    describe_processor(info, &std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default());
}

/// The state of a KVM guest depends on the host's kernel too.
pub(crate) fn describe_host(info: &mut IsolationInfo) {
    describe_host_processor(info);
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let series: Vec<_> = release.split(|c: char| !c.is_ascii_digit()).take(2).collect();
    info.host_kernel = series.join(".");
}

fn describe_processor(info: &mut IsolationInfo, cpuinfo: &str) {
    let first = cpuinfo.lines().take_while(|line| !line.is_empty());
    let fields: Vec<_> = first.filter_map(|line| line.split_once(':')).collect();
    let values = |names: &[&str]| {
        let named = fields.iter().filter(|(name, _)| names.contains(&name.trim()));
        named.map(|(_, value)| value.trim()).collect::<Vec<_>>().join(" ")
    };
    let is_relied_on = |flag: &&str| {
        RELIED_ON.split(' ').any(|name| match name.strip_suffix('*') {
            Some(start) => flag.starts_with(start),
            None => name == *flag,
        })
    };
    info.cpu = values(&["vendor_id", "cpu family", "model", "model name"]);
    let flags = values(&["flags"]);
    let mut flags: Vec<_> = flags.split_whitespace().filter(is_relied_on).collect();
    flags.sort_unstable();
    info.cpu_flags = flags.join(" ");
}

#[cfg(test)]
mod tests {
    use space_core::IsolationLevel;

    use super::*;

    #[test]
    fn memory_needs_the_extensions_that_it_was_saved_with_and_no_other_flag() {
        let host = |flags: &str| {
            let mut info = IsolationInfo::new("firecracker", "1", IsolationLevel::Hardware);
            let first = format!("vendor_id\t: Intel\nmodel\t\t: 106\nflags\t\t: {flags}\n");
            describe_processor(&mut info, &format!("{first}\nmodel\t\t: 1\n"));
            info
        };
        let whole = host("sse2 avx512f md_clear aes");
        let masked = host("aes ibpb sse2");
        assert_eq!((&*whole.cpu, &*whole.cpu_flags), ("Intel 106", "aes avx512f sse2"));
        assert_eq!(masked.missing_flags(&whole), ["avx512f"]);
        assert!(whole.is_like(&masked) && !masked.is_like(&whole));
        assert!(masked.is_like(&host("")), "the first release noted no flags");

        let mut here = host("");
        describe_host(&mut here);
        assert!(here.kernel_series() >= Some((5, 0)), "{here:?}");
    }
}
