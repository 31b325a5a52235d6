"""Describes one rank's commit as its part of a checkpoint."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..adapters.objects import dotted
from . import catalog, outline


def describe(commit: outline.Outline) -> tuple[catalog.Part, dict[str, Any]]:
    """The part, and what to write for each digest: a tensor, or a function for bytes."""
    contents = commit.contents

    def tensor_digest(number: int) -> str:
        digest = hashlib.sha256(repr(contents.places[number][:3]).encode())
        digest.update(contents.data(number))
        return digest.hexdigest()[: outline.DIGEST_LENGTH]

    with ThreadPoolExecutor(4) as pool:
        digests = list(pool.map(tensor_digest, range(len(contents.places))))
    pickles = hashlib.sha256(contents.pickles).hexdigest()[: outline.DIGEST_LENGTH]
    records: dict[str, Any] = {pickles: lambda: contents.pickles}
    records |= {digest: contents.view(number) for number, digest in enumerate(digests)}

    entries: dict[str, dict[str, Any]] = {}
    for path, leaf in commit.entries():
        entry: dict[str, Any] = {"path": path}
        if isinstance(leaf, outline.Reference):
            place = contents.places[leaf.number]
            entry |= {"digest": digests[leaf.number], "tensor": leaf.number}
            entry |= {"dtype": place.dtype, "sizes": place.shape}
            if leaf.placing is not None and leaf.placing.is_slice:
                entry |= {"whole": leaf.placing.shape, "offsets": leaf.placing.offsets}
        else:
            entry["digest"] = outline.digest(leaf, digests)
            records[entry["digest"]] = lambda leaf=leaf: outline.serialize(leaf, contents)
        key = dotted(path)
        while key in entries:  # As with the keys 1 and "1".
            key += "'"
        entries[key] = entry
    tensors = [
        [digest, place.device] for digest, place in zip(digests, contents.places, strict=True)
    ]
    return {"pickles": pickles, "tensors": tensors, "entries": entries}, records
