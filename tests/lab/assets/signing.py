"""Throwaway OpenPGP keys, for what is signed on the real servers."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lab.host import run


@dataclass(frozen=True)
class Signer:
    home: str

    def gpg(self, *arguments: str, stdin: str = "") -> str:
        return run("gpg", "--homedir", self.home, "--batch", "--armor", *arguments, stdin=stdin)

    def public_key(self) -> str:
        return self.gpg("--export")

    def clearsign(self, text: str) -> str:
        return self.gpg("--digest-algo=SHA256", "--clearsign", stdin=text)


@contextmanager
def new_signer(name: str) -> Iterator[Signer]:
    with tempfile.TemporaryDirectory() as home:
        signer = Signer(home)
        try:
            signer.gpg("--passphrase=", "--quick-generate-key", name, "rsa2048", "sign", "never")
            yield signer
        finally:
            run("gpgconf", "--homedir", home, "--kill", "all")
