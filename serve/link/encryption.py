"""The keys and the cipher of one connection: X25519, HKDF-SHA256 and AES-256-GCM."""

import itertools
from typing import Literal

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

KEY_BYTES, NONCE_BYTES = 32, 12


class Cipher:
    """Each direction has its own key, and a frame's nonce is its number in that direction.

    So a frame that is altered, replayed, reordered or sent back to its sender fails to decrypt.
    """

    def __init__(self, send_key: bytes, receive_key: bytes) -> None:
        self._sending, self._receiving = AESGCM(send_key), AESGCM(receive_key)
        self._sent, self._received = itertools.count(), itertools.count()

    def encrypt(self, data: bytes) -> bytes:
        return self._sending.encrypt(next(self._sent).to_bytes(NONCE_BYTES), data, None)

    def decrypt(self, data: memoryview) -> bytes:
        """Raises `InvalidTag` unless this is the next frame that the peer encrypted."""
        return self._receiving.decrypt(next(self._received).to_bytes(NONCE_BYTES), data, None)


class KeyExchange:
    """Both ends get the same keys only if they have the same secret and pool name.

    The key pair is new for each connection, so recorded traffic cannot be decrypted with the secret alone.
    """

    def __init__(self, role: Literal["target", "pool"], pool: str, secret: bytes) -> None:
        self._role, self._pool, self._secret = role, pool, secret
        self._private_key = X25519PrivateKey.generate()
        self.public_key = self._private_key.public_key().public_bytes_raw()

    def cipher(self, peer_key: bytes) -> Cipher:
        """Raises `ValueError` if the peer's public key is not valid."""
        shared = self._private_key.exchange(X25519PublicKey.from_public_bytes(peer_key))
        if self._role == "target":
            to_pool, to_target = self._derive(shared, self.public_key + peer_key)
            return Cipher(send_key=to_pool, receive_key=to_target)
        to_pool, to_target = self._derive(shared, peer_key + self.public_key)
        return Cipher(send_key=to_target, receive_key=to_pool)

    def _derive(self, shared: bytes, public_keys: bytes) -> tuple[bytes, bytes]:
        context = b"specfleet link" + public_keys + self._pool.encode()
        keys = HKDF(SHA256(), 2 * KEY_BYTES, salt=self._secret, info=context).derive(shared)
        return keys[:KEY_BYTES], keys[KEY_BYTES:]
