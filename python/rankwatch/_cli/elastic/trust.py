"""Checks what comes out of the rendezvous's store, which others may be able to write."""

import hashlib
import hmac
import io
import json
import os
import pickle
from typing import Any

from torch.distributed.elastic.rendezvous import RendezvousStateError, dynamic_rendezvous

#: Of all that rankwatch keeps in the store. Hosts of different formats ignore each other.
_FORMAT = 1
#: Signatures are public, so each guess at the token is made slow.
_ROUNDS = 200_000
_STATE_CLASSES = {
    (dynamic_rendezvous.__name__, "_RendezvousState"),
    (dynamic_rendezvous.__name__, "_NodeDesc"),
    ("datetime", "datetime"),
    ("datetime", "timedelta"),
    ("datetime", "timezone"),
}


class Signer:
    """Without a token, anyone can sign."""

    def __init__(self, run_id: str, token: str) -> None:
        salt = os.fsencode(f"rankwatch {_FORMAT} {run_id}")
        self._key = hashlib.pbkdf2_hmac("sha256", os.fsencode(token), salt, _ROUNDS if token else 1)

    def sign(self, subject: str, value: Any) -> str:
        text = json.dumps(value, separators=(",", ":"))
        return f"{self._signature(subject, text)} {text}"

    def read(self, subject: str, signed: str) -> Any:
        """``None`` unless a host of this job has signed it, for this subject."""
        signature, _, text = signed.partition(" ")
        if not (
            signed.isascii() and hmac.compare_digest(signature, self._signature(subject, text))
        ):
            return None
        return json.loads(text)

    def _signature(self, subject: str, text: str) -> str:
        return hmac.new(self._key, os.fsencode(f"{subject}\0{text}"), "sha256").hexdigest()


class _StateUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _STATE_CLASSES:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


def load_state(pickled: bytes) -> Any:
    """torchrun's record of the rendezvous. A plain ``pickle.loads`` would run whatever it says."""
    try:
        return _StateUnpickler(io.BytesIO(pickled)).load()
    except Exception as error:
        raise RendezvousStateError(f"the rendezvous's state is not torchrun's: {error}") from error
