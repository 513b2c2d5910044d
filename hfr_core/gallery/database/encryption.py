"""Encrypts the data of each subject with AES-GCM, under a separate secret per subject.

A database keeps copies of deleted rows in its free space and its logs, and rewriting a whole gallery for each erasure
would take hours. Overwriting the secret makes those copies undecryptable. The secrets are stored in the same database,
so this encryption does not protect against anyone who can read the database.
"""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from hfr_core.errors import HfrError

SECRET_BYTES, NONCE_BYTES = 32, 12


def generate_secret() -> bytes:
    return os.urandom(SECRET_BYTES)


def encrypt_value(secret: bytes, label: str, content: bytes) -> bytes:
    """Return the nonce and the ciphertext. Decryption requires the same `label`: for a template, its release."""
    nonce = os.urandom(NONCE_BYTES)
    return nonce + AESGCM(secret).encrypt(nonce, content, label.encode())


def decrypt_value(secret: bytes, label: str, ciphertext: bytes) -> bytes:
    try:
        return AESGCM(secret).decrypt(ciphertext[:NONCE_BYTES], memoryview(ciphertext)[NONCE_BYTES:], label.encode())
    except (InvalidTag, ValueError):
        raise HfrError("The gallery is damaged: a row fails its integrity check. Restore it from a backup.") from None
