"""The command line behind tests/bin/lab."""

import argparse
import os
import signal
import sys
from collections.abc import Mapping
from typing import NoReturn, get_args

from lab.host import ENVIRONMENT, PYTHON_ENVIRONMENT, LabError
from lab.instance import Lab, Service
from lab.kinds import open_lab
from lab.network import Nat
from lab.nodeconfig import Provider
from lab.routers import switch_wan
from lab.vpc.bare import BareLab
from lab.vpc.endpoint import Access
from lab.vpc.instance import VpcLab


def seconds(text: str) -> int:
    if int(text) <= 0:
        raise ValueError(text)
    return int(text)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="lab",
        description="A cluster, AWS and bare machines, in namespaces on this host.",
        epilog="LAB=name picks an instance. NODEGRAFT_BIN=path replaces the build.",
    )
    add = top.add_subparsers(dest="verb", required=True, metavar="COMMAND").add_parser
    up = add("up", help="start the cluster, the servers and a hub")
    up.add_argument("--vpc", action="store_true", help="in a VPC, with two hubs and a cloud node")
    up.add_argument("--bare", action="store_true", help="with --vpc: nothing that `setup` makes")
    up.add_argument("--endpoint", choices=get_args(Access), help="the API's access, with --vpc")
    add("down", help="remove everything")
    machine = add("machine", help="boot a fresh machine")
    machine.add_argument("name")
    machine.add_argument("--site", help="its LAN")
    machine.add_argument("--nat", choices=get_args(Nat), help="what that site's router does")
    machine.add_argument(
        "--workstation",
        action="store_true",
        help="with the administrator's AWS keys and kubeconfig, and root SSH to its site",
    )
    config = add("config", help="write /root/node.yaml on a machine")
    config.add_argument("name")
    config.add_argument("--provider", required=True, choices=get_args(Provider))
    config.add_argument("--session", type=seconds, metavar="SECONDS", help="life of credentials")
    config.add_argument("--overlay", action="store_true", help="join through the hub, with no CNI")
    execute = add("exec", help="run a command on a machine", usage="lab exec NAME -- COMMAND...")
    execute.add_argument("name")
    add("kubectl", help="run kubectl as the administrator")
    add("aws", help="run the AWS CLI as the administrator")
    add("reboot", help="cut a machine's power and boot it").add_argument("name")
    wan = add("wan", help="cut a site off, or connect it again")
    wan.add_argument("site")
    wan.add_argument("state", choices=("off", "on"))
    add("stop", help="begin an outage").add_argument("service", choices=get_args(Service))
    add("start", help="end an outage").add_argument("service", choices=get_args(Service))
    return top


def parse(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The lab's own arguments, and those that it passes on untouched."""
    own = {"aws": 1, "kubectl": 1, "exec": 2}.get(words[0] if words else "", len(words))
    arguments = parser().parse_args(words[:own])
    rest = words[own:]
    if arguments.verb == "exec":
        rest = rest[1:] if rest[:1] == ["--"] else rest
        if not rest:
            parser().error("exec needs a command: lab exec NAME -- COMMAND...")
    if arguments.verb == "up" and arguments.endpoint and not arguments.vpc:
        parser().error("--endpoint needs --vpc")
    if arguments.verb == "up" and arguments.bare and not arguments.vpc:
        parser().error("--bare needs --vpc")
    return arguments, rest


def become(command: list[str], environment: Mapping[str, str]) -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvpe(command[0], command, environment)


def main() -> None:
    arguments, rest = parse(sys.argv[1:])
    lab = open_lab(os.environ.get("LAB") or "default")
    terminal = {name: os.environ[name] for name in ("TERM",) if name in os.environ}
    match arguments.verb:
        case "up" if arguments.vpc:
            if lab.is_up() and not isinstance(lab, VpcLab):
                raise LabError(f"the lab {lab.name!r} is up with no VPC: run `lab down` first")
            if lab.is_up() and arguments.bare and not isinstance(lab, BareLab):
                raise LabError(f"the lab {lab.name!r} is up, and not bare: run `lab down` first")
            lab = BareLab(lab.name) if arguments.bare else VpcLab(lab.name)
            lab.up()
            if arguments.endpoint:
                lab.endpoint.set_access(arguments.endpoint)
        case "up":
            Lab(lab.name).up()
        case "down":
            lab.down()
        case "machine":
            lab.new_machine(
                arguments.name,
                site=arguments.site,
                nat=arguments.nat,
                workstation=arguments.workstation,
            )
        case "config":
            machine = lab.machine(arguments.name)
            lab.config(
                machine,
                arguments.provider,
                session=arguments.session,
                overlay=arguments.overlay,
                open_host=False,
            )
        case "exec":
            become(lab.machine(arguments.name).command(*rest, env=terminal), PYTHON_ENVIRONMENT)
        case "kubectl":
            lab.require_up()
            become(lab.cluster.kubectl_command(*rest), ENVIRONMENT | terminal)
        case "aws":
            lab.require_up()
            become(lab.aws_command("aws", *rest), ENVIRONMENT | terminal)
        case "reboot":
            lab.machine(arguments.name).reboot()
        case "wan":
            switch_wan(lab.existing_site(arguments.site), on=arguments.state == "on")
        case "stop":
            lab.stop(arguments.service)
        case "start":
            lab.start(arguments.service)


if __name__ == "__main__":
    try:
        main()
    except LabError as error:
        sys.exit(f"lab: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
