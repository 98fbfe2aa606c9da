"""The record of which slides and patients a model or an encoder has learnt from. It names none of them."""

import bisect
import functools
import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from histograph.arrays import Integers
from histograph.cohort.patients import Identity
from histograph.errors import InputError
from histograph.storage import hash_values

TRAINED, HARDENED = "the model was trained", "the encoder was hardened"
SCRYPT_COST = 1 << 13  # about 13 ms and 8 MB for each id

Key = tuple[str, str]


@dataclass(frozen=True)
class Seen:
    how: str
    digests: list[str]
    """Sorted, so that nothing links a slide to its patient."""
    salt: str | None = None
    """None for a record of format version 1, which holds the keys themselves."""
    cost: int = 0

    @classmethod
    def of(cls, how: str, slides: Iterable[Identity]) -> Self:
        return cls.in_plain(how, (key for slide in slides for key in slide.keys)).hashed()

    @classmethod
    def in_plain(cls, how: str, keys: Iterable[Key]) -> Self:
        return cls(how, sorted({f"{kind}:{name}" for kind, name in keys}))

    @classmethod
    def from_version_1(cls, how: str, stored: dict[str, Any]) -> Self:
        kinds = {"slides": "slide", "patients": "patient", "fingerprints": "content"}
        return cls.in_plain(how, ((kind, name.casefold()) for field, kind in kinds.items() for name in stored[field]))

    @classmethod
    def of_encoder(cls, record: str) -> Self:
        stored = json.loads(record)
        return cls(**stored) if "digests" in stored else cls.from_version_1(HARDENED, stored)

    def as_json(self) -> str:
        return json.dumps(asdict(self))

    def hashed(self) -> Self:
        """The salt comes from the slides' own hashes: unique to the cohort, and yet the same when a run is repeated."""
        if self.salt is not None:
            return self
        salted = replace(self, salt=hash_values(self.digests)[:32], cost=SCRYPT_COST)
        keys = [(kind, name) for kind, _, name in (key.partition(":") for key in self.digests)]
        return replace(salted, digests=sorted(salted.digests_of(keys)))

    def holds(self, digest: str) -> bool:
        place = bisect.bisect_left(self.digests, digest)
        return self.digests[place : place + 1] == [digest]

    def digests_of(self, keys: Sequence[Key]) -> list[str]:
        if self.salt is None:
            return [f"{kind}:{name}" for kind, name in keys]
        digest = functools.partial(_digest, self.salt, self.cost)
        with ThreadPoolExecutor(os.process_cpu_count()) as pool:
            return list(pool.map(digest, keys))


@functools.lru_cache(1 << 16)
def _digest(salt: str, cost: int, key: Key) -> str:
    if key[0] == "content":  # a hash cannot be guessed, as an id can
        return hash_values(salt, key)[:16]
    return hashlib.scrypt(":".join(key).encode(), salt=salt.encode(), n=cost, r=8, p=1, dklen=8).hex()


def find_seen(records: Sequence[Seen], slides: Sequence[Identity], groups: Integers | None = None) -> dict[str, str]:
    """Why each slide that cannot test a model cannot, by id. One such slide rules out the rest of its group."""
    causes: dict[str, str] = {}
    for record in records:
        keys = list({key for slide in slides for key in slide.keys})
        seen = {key for key, digest in zip(keys, record.digests_of(keys), strict=True) if record.holds(digest)}
        for slide in slides:
            if key := next((key for key in slide.keys if key in seen), None):
                causes.setdefault(slide.id, f"{record.how} on {_what(slide, key)}")
    if groups is not None:
        pairs = list(zip(slides, groups.tolist(), strict=True))
        through = {group: slide.id for slide, group in pairs if slide.id in causes}
        for slide, group in pairs:
            if group in through and slide.id not in causes:
                causes[slide.id] = f"it is of one patient with {through[group]} (where {causes[through[group]]})"
    return causes


def not_counted(source: object, cause: str) -> InputError:
    return InputError(
        str(source), f"not counted, because {cause}", "Evaluate on other patients, or read the model's metrics.json"
    )


def _what(slide: Identity, key: Key) -> str:
    kind, name = key
    if kind == "slide":
        return "a slide with this id" if name == slide.id.casefold() else f"its listed duplicate, {name}"
    return f"its patient, {slide.patient or name}" if kind == "patient" else "the same slide under another name"
