"""Serve the fake until it is signalled: `python -m fake_aws --help`."""

import argparse
from pathlib import Path

from fake_aws.server import serve


def address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    return host, int(port)


def main() -> None:
    parser = argparse.ArgumentParser(prog="fake_aws", description="A strict stand-in for AWS.")
    add = parser.add_argument
    add("--listen", required=True, type=address, metavar="HOST:PORT", help="the HTTPS listener")
    add("--cert", required=True, type=Path, help="PEM certificate for fake_aws.names.HOSTS")
    add("--key", required=True, type=Path, help="its PEM private key")
    add("--state", required=True, type=Path, help="directory that outlives a restart")
    add("--control", required=True, type=Path, help="Unix socket for fake_aws.control")
    add("--registry", type=address, metavar="HOST:PORT", help="plain HTTP registry behind ECR")
    add("--router", type=Path, help="Unix socket that is told of each change to the VPC")
    args = parser.parse_args()
    serve(args.listen, args.cert, args.key, args.state, args.control, args.registry, args.router)


if __name__ == "__main__":
    main()
