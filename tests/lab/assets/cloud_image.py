"""What an EC2 instance boots from: the root filesystem, and a layer with cloud-init."""

from pathlib import Path

from lab import addresses as at
from lab.assets import Assets
from lab.assets.cache import cached
from lab.host import ENVIRONMENT, run

INSTALL = """
cd "$1"
mkdir changes work root
cp -a "$2/var" var
mount -t overlay -o "lowerdir=$2,upperdir=$1/changes,workdir=$1/work" overlay root
mount --bind var root/var
mount --bind -o ro "$3/debian" root/mnt
mount -t proc proc root/proc
echo 'deb [trusted=yes] file:/mnt bookworm main' >root/etc/apt/sources.list
chroot root apt-get -qq update
chroot root apt-get -qq -y --no-install-recommends install cloud-init
"""

# A machine has no disk to grow and no sshd, and generating a locale would slow its boot.
UNUSED_MODULES = "growpart|resizefs|ssh|set-passwords|ssh-authkey.*|keys-to-console|locale"


def build_cloud_image(out: Path, root_filesystem: Path, repository: Path) -> None:
    """In the layout of `Disk.snapshot`."""
    variables = ENVIRONMENT | {"DEBIAN_FRONTEND": "noninteractive"}
    run(
        *("unshare", "--mount", "--net", "--pid", "--uts", "--fork"),
        *("env", "--ignore-environment", *map("=".join, variables.items())),
        *("sh", "-ec", f"umask 022\n{INSTALL}", "sh", out, root_filesystem, repository),
    )
    run("sed", "-Ei", f"/^ - ({UNUSED_MODULES})$/d", out / "changes/etc/cloud/cloud.cfg")
    run("rm", "-rf", "--one-file-system", out / "work", out / "root")


def cloud_image(assets: Assets) -> Path:
    return cached(build_cloud_image, assets.root_filesystem, assets.sites[at.APT_HOST])
