#!/bin/sh
# Tries deploy/space.service in a VM. `boot` starts systemd, which runs `check` as a service. The
# first check ends in a reboot, and the second sees what has come through that.
set -eu
export SPACE_TOOLS=/fixtures/tools SPACE_URL=unix:/var/lib/space/socket

if [ "$1" = boot ]; then
    if [ ! -e /before-reboot ]; then
        mkdir /etc/systemd/system/space.service.d
        printf '[Service]\nEnvironment=SPACE_TOOLS=%s\n' $SPACE_TOOLS > /etc/systemd/system/space.service.d/tools.conf
        cat > /etc/systemd/system/check.service <<UNIT
[Unit]
SuccessAction=reboot
FailureAction=poweroff
[Service]
ExecStart=/bin/sh $0 check
StandardOutput=truncate:/check.log
[Install]
WantedBy=multi-user.target
UNIT
        systemctl --quiet enable space check
    fi
    # The guest's daemon is process 1, so systemd gets a namespace in which it is that.
    for module in kvm_amd loop btrfs; do /proc/1/exe $module; done
    mkdir /sys/fs/cgroup/systemd
    rm -f /check.log
    start='umount /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup; exec /lib/systemd/systemd'
    # It can hand controllers on only from a cgroup that has no other process.
    enter='echo 0 > /sys/fs/cgroup/systemd/cgroup.procs; exec unshare --cgroup /bin/sh -c "$0"'
    env -i container=space unshare --pid --fork --mount-proc /bin/sh -c "$enter" "$start" || true
    cat /check.log
    exec test "$(tail -n 1 /check.log)" = passed
fi

trap '[ $? = 0 ] || journalctl --no-pager --boot --unit space' EXIT
set -x
ready() {
    until space ls > /dev/null 2>&1; do
        if systemctl --quiet is-failed space; then exit 1; fi
        sleep 1
    done
}
runtime() { systemctl show --property MainPID --value space; }
vmm() { space inspect kept --json | grep -o '"vmm_pid": *[0-9]*' | tr -dc 0-9; }
remembers() { [ "$(space exec kept -- cat /dev/shm/note)" = remembered ]; }

ready
if [ -e /before-reboot ]; then
    remembers
    space rm kept

    # A package's install has udev apply its rules again. The workflow's rule outlasts that.
    mode_after_rules() { udevadm trigger --settle --action=add --name-match=kvm; stat -c %a /dev/kvm; }
    chmod 666 /dev/kvm
    [ "$(mode_after_rules)" = 660 ]
    sed -n '/#/d; /udev/s/sudo //p' /fixtures/workflow.yml | sh -e
    [ "$(mode_after_rules)" = 666 ]
else
    tr '\0' '\n' < "/proc/$(runtime)/environ" | grep -x HOME=/root
    space create tar:/fixtures/root.tar --name kept --memory 128M
    space exec kept -- sh -c 'echo remembered > /dev/shm/note'
    first=$(vmm)
    group=/sys/fs/cgroup/system.slice/space.service/space-vmm-$first
    grep -x "$first" "$group/cgroup.procs"
    grep '^[0-9]' "$group/memory.max"
    grep '^[0-9]' "$group/cpu.max"

    systemctl restart space
    ready
    remembers
    [ "$(vmm)" = "$first" ]

    crashed=$(runtime)
    kill -9 "$crashed"
    while [ -e "/proc/$crashed" ]; do sleep 1; done
    ready
    remembers
    [ "$(vmm)" = "$first" ]

    systemctl stop space
    [ "$(systemctl show --property Result --value space)" = success ]
    [ ! -e "/proc/$first/exe" ]
    systemctl start space
    ready
    remembers
    touch /before-reboot
fi
set +x
echo passed
