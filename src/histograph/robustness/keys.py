"""Ed25519 keys as PEM files, which OpenSSL reads too."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from histograph.errors import InputError
from histograph.storage import atomic_path, write_bytes


def write_keys(private: Path, public: Path) -> None:
    for path in (private, public):
        if os.path.lexists(path):
            raise InputError(path, "exists, and a key is never overwritten", "Give another --out")
    key, pem = Ed25519PrivateKey.generate(), serialization.Encoding.PEM
    with atomic_path(private) as partial:
        partial.touch(0o600, exist_ok=False)  # before any of it is written
        partial.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    write_bytes(public, key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo))


def read_private_key(path: Path) -> Ed25519PrivateKey:
    remedy = "Give the file that `keygen` wrote, not its .pub"
    return _read(path, lambda pem: serialization.load_pem_private_key(pem, None), Ed25519PrivateKey, "private", remedy)


def read_public_key(path: Path) -> Ed25519PublicKey:
    return _read(
        path, serialization.load_pem_public_key, Ed25519PublicKey, "public", "Give the .pub file that `keygen` wrote"
    )


def _read(path: Path, load: Callable[[bytes], object], kind: type, name: str, remedy: str) -> Any:
    try:
        with path.open("rb") as file:
            key = load(file.read(4096))
    except OSError as error:
        raise InputError(path, f"cannot be read ({error.strerror})", remedy) from error
    except ValueError, TypeError, UnsupportedAlgorithm:
        key = None
    if not isinstance(key, kind):
        raise InputError(path, f"is not an unencrypted Ed25519 {name} key", remedy)
    return key
