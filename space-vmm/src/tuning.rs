//! The settings of a host that make KVM slow, or Firecracker unsafe.

use space_core::{Error, ErrorKind, Result};

/// A finding for each setting that matters on this host. `read` gives the content of a file, or nothing.
pub(crate) fn inspect(
    has_firecracker: bool,
    read: impl Fn(&str) -> String,
) -> Vec<(&'static str, Result<String>)> {
    let finding = |is_fine, [fine, fault, remedy]: [&str; 3]| match is_fine {
        true => Ok(fine.to_owned()),
        false => Err(Error::new(ErrorKind::HostSetup, fault).with_remedy(remedy)),
    };
    let mut findings = Vec::new();
    // Before Linux 6.0 a move between cgroups is always quick.
    if !read("/proc/sys/kernel/osrelease").starts_with("5.") {
        let mounts = read("/proc/self/mounts");
        let mut cgroups = mounts.lines().filter(|line| line.contains(" cgroup"));
        let texts = [
            "is on",
            "is off, so each move of a VMM's thread into a cgroup is slow",
            "run `mount -o remount,favordynmods /sys/fs/cgroup`, or boot with cgroup_favordynmods=true",
        ];
        findings
            .push(("favordynmods", finding(cgroups.any(|it| it.contains("favordynmods")), texts)));
    }
    // A processor that is affected needs the mitigation.
    let setting = read("/sys/module/kvm/parameters/nx_huge_pages");
    let exposure = read("/sys/devices/system/cpu/vulnerabilities/itlb_multihit");
    if !setting.is_empty() && exposure.starts_with("Not affected") {
        let texts = [
            "is never",
            "KVM starts a thread for each VM, against a flaw that this processor does not have",
            "boot with kvm.nx_huge_pages=never",
        ];
        findings.push(("nx_huge_pages", finding(setting.trim() == "never", texts)));
    }
    // Without it, kernels from before May 2025 put the heap of a static program where it may not
    // grow, which a Firecracker with only its built-in filter does not survive.
    if has_firecracker {
        let texts = [
            "is on",
            "addresses are not randomized, so Firecracker is easier to attack, and one that `space setup` did not get may hang",
            "run `sysctl kernel.randomize_va_space=2`",
        ];
        let level = read("/proc/sys/kernel/randomize_va_space");
        findings.push(("aslr", finding(!matches!(level.trim(), "0" | "1"), texts)));
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The findings on a host with these five files, with a `!` for a fault.
    fn findings(contents: [&str; 5]) -> String {
        let names = ["osrelease", "mounts", "nx_huge_pages", "itlb_multihit", "randomize_va_space"];
        let read = |path: &str| {
            format!("{}\n", contents[names.iter().position(|it| path.ends_with(it)).unwrap()])
        };
        let shown = inspect(true, read).into_iter();
        let shown = shown.map(|(name, it)| format!("{name}{}", if it.is_ok() { "" } else { "!" }));
        shown.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_setting_is_named_only_where_it_helps_and_is_safe() {
        let plain = "cgroup2 /sys/fs/cgroup cgroup2 rw,nsdelegate 0 0";
        let tuned = "cgroup2 /sys/fs/cgroup cgroup2 rw,favordynmods 0 0";
        let safe = "Not affected";
        let affected = "KVM: Mitigation: Split huge pages";
        assert_eq!(
            findings(["6.1.0", plain, "N", safe, "0"]),
            "favordynmods! nx_huge_pages! aslr!"
        );
        assert_eq!(
            findings(["6.1.0", tuned, "never", safe, "2"]),
            "favordynmods nx_huge_pages aslr"
        );
        assert_eq!(findings(["5.15.0", plain, "Y", affected, "2"]), "aslr");
    }
}
