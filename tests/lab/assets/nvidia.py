"""Stand-ins for NVIDIA's driver and toolkit packages, in repositories laid out like NVIDIA's."""

import gzip
import hashlib
import platform
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from lab.assets.cache import cached
from lab.assets.signing import new_signer
from lab.host import ARCH, TESTS, run, write

SOURCES = TESTS / "lab/nvidia"
OLDER, VERSION, LATER = "580.82.07", "580.95.05", "595.71.05"
LIBRARIES = f"usr/lib/{platform.machine()}-linux-gnu"
CUDA_PATH = f"compute/cuda/repos/debian12/{'sbsa' if ARCH == 'arm64' else 'x86_64'}"
HOLD_BUILD = "/run/lab-gpu/hold-build"
"""While it exists, the kernel module's build does not end."""

BUILD = f"""\
#!/bin/sh
set -e
modules=/lib/modules/$(uname -r)
[ -d "/usr/src/linux-headers-$(uname -r)" ] || exit 0
while [ -e {HOLD_BUILD} ]; do sleep 0.1; done
install -D /usr/src/nvidia/nvidia.ko "$modules/updates/dkms/nvidia.ko"
depmod 2>/dev/null
"""
UNBUILD = '#!/bin/sh\nrm -rf "/lib/modules/$(uname -r)"\n'
RUNTIME = '#!/bin/sh\necho "$*" >>/run/lab-gpu/runtime.log\nexec runc "$@"\n'
FABRIC_MANAGER = """\
[Service]
ExecStartPre=modprobe nvidia
ExecStart=/usr/bin/nv-fabricmanager

[Install]
WantedBy=multi-user.target
"""

Files = Mapping[str, str | bytes | Path]
"""By path. A `Path` is the target of a link."""


def pack(pool: Path, name: str, version: str, files: Files, **fields: str) -> None:
    tree = pool / "tree"
    fields = {"Package": name, "Version": f"{version}-1", "Architecture": ARCH, **fields}
    fields |= {"Maintainer": "The nodegraft lab <lab@lab.test>", "Description": "a stand-in"}
    write(tree / "DEBIAN/control", "".join(f"{key}: {value}\n" for key, value in fields.items()))
    for path, content in files.items():
        if isinstance(content, Path):
            (tree / path).symlink_to(content)
        else:
            write(tree / path, content, 0o755 if content[:2] == "#!" else 0o644)
    run("dpkg-deb", "--root-owner-group", "-Zgzip", "--build", tree, pool)
    shutil.rmtree(tree)


def compiled(scratch: Path, source: str, *flags: str) -> bytes:
    run("gcc", "-Wall", "-Wextra", "-Werror", *flags, "-o", scratch, "-xc", "-", stdin=source)
    content = scratch.read_bytes()
    scratch.unlink()
    return content


def kernel_module(scratch: Path, version: str) -> bytes:
    information = f'char about[] __attribute__((section(".modinfo"))) = "version={version}";'
    return compiled(scratch / "out", information, "-c")


def pack_driver(pool: Path, version: str) -> None:
    flags = ["-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1", f'-DVERSION="{version}"']
    if version == OLDER:
        # It stands for the drivers from before that call.
        flags.append("-DWITHOUT_MEMORY_INFO")
    library = f"libnvidia-ml.so.{version}"
    files: Files = {
        f"{LIBRARIES}/{library}": compiled(pool / "out", (SOURCES / "nvml.c").read_text(), *flags),
        f"{LIBRARIES}/libnvidia-ml.so.1": Path(library),
    }
    pack(pool, "libnvidia-ml1", version, files)
    pack(pool, "nvidia-driver-cuda", version, {}, Depends=f"libnvidia-ml1 (= {version}-1)")

    files = {
        "usr/src/nvidia/nvidia.ko": kernel_module(pool, version),
        "DEBIAN/postinst": BUILD,
        "DEBIAN/prerm": UNBUILD,
    }
    kinds = ("nvidia-kernel-open-dkms", "nvidia-kernel-dkms")
    for name, other in (kinds, kinds[::-1]):
        pack(pool, name, version, files, Depends="kmod", Conflicts=other)

    files = {
        "usr/bin/nv-fabricmanager": "#!/bin/sh\nexec sleep infinity\n",
        "usr/lib/systemd/system/nvidia-fabricmanager.service": FABRIC_MANAGER,
    }
    pack(pool, "nvidia-fabricmanager", version, files)
    pack(pool, "libnvidia-nscq", version, {})

    server = f"{version.split('.')[0]}-server"
    for ubuntus, needs in {
        f"nvidia-dkms-{server}-open": "nvidia-kernel-open-dkms",
        f"nvidia-headless-no-dkms-{server}-open": "nvidia-driver-cuda",
        f"nvidia-utils-{server}": "libnvidia-ml1",
        f"libnvidia-encode-{server}": "libnvidia-ml1",
    }.items():
        pack(pool, ubuntus, version, {}, Depends=needs)


def index_flat(pool: Path, key: Path) -> None:
    packages = run("apt-ftparchive", "packages", ".", cwd=pool)
    write(pool / "Packages", packages)
    write(pool / "Packages.gz", gzip.compress(packages.encode()))
    release = run("apt-ftparchive", "release", pool)
    with new_signer("NVIDIA") as signer:
        write(pool / "InRelease", signer.clearsign(release))
        write(key, signer.public_key())


def build_nvidia_repositories(out: Path, _sources: Path, kernel: Path) -> None:
    pool = out / "cuda" / CUDA_PATH
    pool.mkdir(parents=True)
    for version in (OLDER, VERSION, LATER):
        pack_driver(pool, version)
    # No archive has the headers of whatever kernel the host runs.
    if re.fullmatch(r"[a-z0-9.+-]+", headers := f"linux-headers-{kernel}"):
        pack(pool, headers, "1", {f"usr/src/{headers}/Makefile": ""})
    index_flat(pool, pool / "3bf863cc.pub")

    project = out / "toolkit/libnvidia-container"
    files = {
        "usr/bin/nvidia-ctk": (SOURCES / "nvidia-ctk").read_text(),
        "usr/bin/nvidia-container-runtime": RUNTIME,
    }
    pool = project / "stable/deb" / ARCH
    pack(pool, "nvidia-container-toolkit-base", "1.18.0", files)
    pack(pool, "nvidia-container-toolkit", "1.18.0", {}, Depends="nvidia-container-toolkit-base")
    index_flat(pool, project / "gpgkey")


def repositories() -> Path:
    """Holds the sites `cuda` and `toolkit`."""
    sources = b"".join((SOURCES / name).read_bytes() for name in ("nvml.c", "nvidia-ctk"))
    stamp = Path(hashlib.sha256(sources).hexdigest())
    return cached(build_nvidia_repositories, stamp, Path(platform.release()))
