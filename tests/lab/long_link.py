"""Delay and loss on a site's uplink. A kernel may lack netem, so VDE's wirefilter adds them."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from lab.host import LabError, wait_for
from lab.network import Site


@contextmanager
def long_link(site: Site, round_trip_ms: int, loss_percent: float) -> Iterator[None]:
    """Each direction loses that share. It is slow, and has no offloads, so packets go singly."""
    if not (shutil.which("vde_switch") and shutil.which("wirefilter")):
        raise LabError("delay and loss need the packages vde-switch and vde-wirefilter")
    cloud = site.cloud
    port, bridge, near, far = (f"{name}{site.index}" for name in ("site", "long", "near", "far"))
    with ExitStack() as undo:

        def start(*command: str | Path) -> None:
            # Each of the two ends when its input does.
            process = subprocess.Popen(
                cloud.command(*command), stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
            )
            undo.enter_context(process)
            undo.callback(process.terminate)

        cloud.ip(
            f"link add {bridge} up type bridge",
            *(f"tuntap add {tap} mode tap" for tap in (near, far)),
            f"link set {near} master {bridge} up",
            f"link set {far} master wan up",
        )
        undo.callback(cloud.ip, *(f"link delete {link}" for link in (bridge, near, far)))
        switch = Path(undo.enter_context(tempfile.TemporaryDirectory()), "switch")
        start("vde_switch", "--hub", "--tap", near, "--sock", switch)
        wait_for("VDE's switch", (switch / "ctl").exists)
        faults = ("-d", str(round_trip_ms // 2), "-l", str(loss_percent))
        start("wirefilter", "-v", f"{switch}:tap://{far}", *faults)
        wait_for("wirefilter", lambda: "LOWER_UP" in cloud.run("ip", "link", "show", far))
        cloud.ip(f"link set {port} master {bridge}")
        undo.callback(cloud.ip, f"link set {port} master wan")
        yield
