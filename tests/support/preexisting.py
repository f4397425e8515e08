"""What a machine's owner may have set up before nodegraft came."""

from lab import addresses as at
from lab.host import ARCH

APT_INSTALL = "apt-get -y -o Dpkg::Options::=--force-confold install"
DEBIANS_CONTAINERD = f"apt-get update; {APT_INSTALL} containerd"
DOCKERS_CONTAINERD = f"""
repository=https://{at.DOCKER_HOST}/linux/debian
curl -fsS -o /usr/share/keyrings/docker.asc $repository/gpg
echo "deb [arch={ARCH} signed-by=/usr/share/keyrings/docker.asc] $repository bookworm stable" \
    >/etc/apt/sources.list.d/docker.list
apt-get update; {APT_INSTALL} containerd.io
"""
SWAP_LINES = (b"/swap.img\tnone\tswap\tsw\t0\t0\n", b"  UUID=1234 none swap defaults,nofail 0 0")
FSTAB = (
    b"# swap was on /dev/sda3 \xff\n\n",
    b"tmpfs   /srv/swap  tmpfs  noauto  0 0 \r\n",
    SWAP_LINES[0],
    b"#/old none swap sw 0 0\n",
    SWAP_LINES[1],
)
INSTALL_UFW = "apt-get update; apt-get install -y ufw"
