"""The commands of a guide with the output that it shows for them, and a reader who types them."""

import re
import textwrap
from dataclasses import dataclass

from lab import addresses as at
from lab.host import TESTS, kubernetes, wait_for
from lab.machine import Machine

CONSOLE_BLOCK = re.compile(r"^ *```console\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
SAVED_FILE = re.compile(r"Save this as `(.+?)`:\n\n *```\w+\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
ELAPSED = re.compile(r"^\[ *[\d.]+s\]")
OMISSION = "..."
CLUSTER = re.compile(r"\bprod\b")
IMAGE = "image: busybox"
LAGGING = ("nodegraft nodes", "nodegraft status", "kubectl get", "kubectl logs")
"""What these show follows a change by a moment."""


@dataclass(frozen=True)
class Step:
    command: str
    shown: list[str]

    def lines_missing_from(self, output: str) -> list[str]:
        """Words with a digit are IDs, addresses and times, and may differ. The order may not."""
        printed = iter(map(outline, output.splitlines()))
        expected = (line for line in self.shown if line.strip() not in ("", OMISSION))
        return [line for line in expected if outline(line) not in printed]


def outline(line: str) -> list[str]:
    return ["#" if re.search(r"\d", word) else word for word in ELAPSED.sub("", line).split()]


def text_of(guide: str) -> str:
    """`guide` is a path in the repository, with `#HEADING` for one section of it."""
    page, _, heading = guide.partition("#")
    text = (TESTS.parent / page).read_text()
    return text.split(f"\n## {heading}\n")[1].split("\n## ")[0] if heading else text


def steps_of(guide: str) -> list[Step]:
    """Each line that begins with `$ ` in a `console` block."""
    steps = []
    for block in CONSOLE_BLOCK.findall(text_of(guide)):
        for part in re.split(r"^\$ ", textwrap.dedent(block), flags=re.MULTILINE)[1:]:
            command, *shown = part.splitlines()
            steps.append(Step(command, shown))
    return steps


def files_of(guide: str) -> dict[str, str]:
    """Those that the page tells its reader to save, by their names."""
    found = SAVED_FILE.findall(text_of(guide))
    return {name: textwrap.dedent(text) for name, text in found}


def install_kubectl(machine: Machine) -> None:
    machine.write("/usr/local/bin/kubectl", (kubernetes() / "bin/kubectl").read_bytes(), 0o755)


def follow(machine: Machine, step: Step) -> None:
    script = f"exec 2>&1; {CLUSTER.sub(at.CLUSTER, step.command)}"
    lags = any(command in step.command for command in LAGGING)

    def is_as_shown() -> bool:
        result = machine.run("sh", "-c", script, timeout=900, check=not lags)
        print(f"$ {step.command}\n{result.stdout}")
        missing = step.lines_missing_from(re.sub(rf"\b{at.CLUSTER}\b", "prod", result.stdout))
        assert lags or missing == [], step.command
        return result.returncode == 0 and not missing

    wait_for(f"what the guide shows for `{step.command}`", is_as_shown, 180)


def follow_guide(machine: Machine, guide: str) -> None:
    for name, text in files_of(guide).items():
        machine.write(f"/root/{name}", text.replace(IMAGE, f"image: {at.BUSYBOX_IMAGE}"))
    steps = steps_of(guide)
    assert any(step.lines_missing_from("") for step in steps), "the guide shows no output"
    for step in steps:
        follow(machine, step)
