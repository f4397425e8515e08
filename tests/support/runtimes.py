"""The containerd and runc on a lab machine."""

from lab.machine import Machine

NEWER_RUNC = """
cd "$(mktemp -d)"; apt-get -qq download runc; dpkg-deb -R runc*.deb new; cd new
echo padding >> usr/sbin/runc
sed -i 's/^Version: .*/&.1/' DEBIAN/control
find usr -type f -exec md5sum {} + > DEBIAN/md5sums
dpkg-deb -Znone -b . ../new.deb; dpkg -i ../new.deb
"""


def running_binary(machine: Machine) -> str:
    return machine.sh("readlink /proc/$(systemctl show --value --property=MainPID containerd)/exe")


def package_of(machine: Machine, path: str) -> str:
    return machine.run("dpkg-query", "--search", path, check=False).stdout.partition(":")[0]
