"""The initiator's half of WireGuard, from the protocol's definition. It checks nothing it sends."""

import hashlib
import hmac
import secrets
import socket
import struct
import time

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

CONSTRUCTION = b"Noise_IKpsk2_25519_ChaChaPoly_BLAKE2s"
IDENTIFIER = b"WireGuard v1 zx2c4 Jason@zx2c4.com"
INITIATION, RESPONSE, COOKIE, DATA = 1, 2, 3, 4
SIZES = {INITIATION: 148, RESPONSE: 92, COOKIE: 64, DATA: 32}
TAI64_EPOCH = (1 << 62) + 10


def digest(*parts: bytes) -> bytes:
    return hashlib.blake2s(b"".join(parts)).digest()


def derive(chain: bytes, material: bytes, count: int) -> list[bytes]:
    secret = hmac.digest(chain, material, "blake2s")
    keys = [b""]
    for number in range(1, count + 1):
        keys.append(hmac.digest(secret, keys[-1] + bytes([number]), "blake2s"))
    return keys[1:]


def agree(private: X25519PrivateKey, public: bytes) -> bytes:
    return private.exchange(X25519PublicKey.from_public_bytes(public))


def nonce(counter: int) -> bytes:
    return struct.pack("<4xQ", counter)


class Tunnel:
    """Send `initiation`, give the answer to `complete`, and then `seal` packets."""

    def __init__(self, own: X25519PrivateKey, peer: bytes) -> None:
        self._own = own
        self._ephemeral = X25519PrivateKey.generate()
        self._index = secrets.token_bytes(4)
        self._their_index = b""
        self._key = b""
        self._counter = 0
        ephemeral = self._ephemeral.public_key().public_bytes_raw()
        chain = digest(CONSTRUCTION)
        transcript = digest(digest(digest(chain, IDENTIFIER), peer), ephemeral)
        (chain,) = derive(chain, ephemeral, 1)
        message = struct.pack("<I", INITIATION) + self._index + ephemeral

        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        stamp = struct.pack("!QI", TAI64_EPOCH + seconds, nanoseconds)
        for private, field in (
            (self._ephemeral, own.public_key().public_bytes_raw()),
            (own, stamp),
        ):
            chain, key = derive(chain, agree(private, peer), 2)
            sealed = ChaCha20Poly1305(key).encrypt(nonce(0), field, transcript)
            transcript = digest(transcript, sealed)
            message = message + sealed
        mac = hashlib.blake2s(message, key=digest(b"mac1----", peer), digest_size=16).digest()
        self.initiation = message + mac + bytes(16)
        self._chain = chain
        self._transcript = transcript

    def answers(self, packet: bytes) -> bool:
        return packet[:4] == struct.pack("<I", RESPONSE) and packet[8:12] == self._index

    def complete(self, response: bytes) -> None:
        theirs = response[12:44]
        chain = self._chain
        for material in (theirs, agree(self._ephemeral, theirs), agree(self._own, theirs)):
            (chain,) = derive(chain, material, 1)
        chain, mixed, key = derive(chain, bytes(32), 3)
        transcript = digest(digest(self._transcript, theirs), mixed)
        ChaCha20Poly1305(key).decrypt(nonce(0), response[44:60], transcript)
        self._their_index, self._key = response[4:8], derive(chain, b"", 2)[0]

    def seal(self, packet: bytes) -> bytes:
        counter = self._counter
        self._counter = self._counter + 1
        padded = packet + bytes(-len(packet) % 16)
        header = struct.pack("<I4sQ", DATA, self._their_index, counter)
        return header + ChaCha20Poly1305(self._key).encrypt(nonce(counter), padded, None)


def datagram(source: str, target: tuple[str, int], payload: bytes) -> bytes:
    """An IPv4 packet that holds UDP."""
    body = struct.pack("!4H", 9, target[1], 8 + len(payload), 0) + payload
    start = struct.pack("!BxH4xBB", 0x45, 20 + len(body), 64, socket.IPPROTO_UDP)
    addresses = socket.inet_aton(source) + socket.inet_aton(target[0])
    checksum: int = -sum(struct.unpack("!9H", start + addresses)) % 0xFFFF
    return start + checksum.to_bytes(2) + addresses + body
