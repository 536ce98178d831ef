"""What the in-memory store knows of the contexts that it does not have: whether each has lost its history.

An id that the store issued ends in a keyed hash of its other digits, so the id itself shows that it once had a context.
Any other id is taken to be new. Only the exceptions to those two rules are recorded, in 8 bytes each: a chosen id whose
context was dropped, and an issued id whose context was deleted. No record is ever forgotten.
"""

import os
from array import array
from bisect import bisect_left, insort
from hashlib import blake2s

from .interface import StoreKey

#: The records are spread over this many sorted arrays, so that an insertion moves few of them.
_BUCKETS = 1024


class AbsentContexts:
    def __init__(self) -> None:
        self._keyed = blake2s(os.urandom(32), digest_size=4)
        self._exceptions: dict[int, array[int]] = {}

    def issue(self, namespace: str) -> StoreKey:
        """A new key, whose id is 96 random bits and 32 that only this store can tell from random."""
        digits = os.urandom(12).hex()
        return StoreKey(namespace, digits + self._signature(namespace, digits))

    def was_issued(self, key: StoreKey) -> bool:
        namespace, context_id = key
        return len(context_id) == 32 and context_id[24:] == self._signature(namespace, context_id[:24])

    def has_lost_history(self, key: StoreKey, *, issued: bool) -> bool:
        return issued != (self._position(hash(key)) is not None)

    def add(self, key: StoreKey, *, issued: bool, lost_history: bool) -> None:
        """A context leaves the store."""
        if lost_history != issued:
            fingerprint = hash(key)
            insort(self._exceptions.setdefault(fingerprint % _BUCKETS, array("q")), fingerprint)

    def remove(self, key: StoreKey) -> None:
        """A context enters the store."""
        if (position := self._position(fingerprint := hash(key))) is not None:
            del self._exceptions[fingerprint % _BUCKETS][position]

    def _position(self, fingerprint: int) -> int | None:
        bucket = self._exceptions.get(fingerprint % _BUCKETS, ())
        position = bisect_left(bucket, fingerprint)
        return position if position < len(bucket) and bucket[position] == fingerprint else None

    def _signature(self, namespace: str, digits: str) -> str:
        keyed = self._keyed.copy()
        keyed.update((digits + namespace).encode("utf-8", "surrogatepass"))
        return keyed.hexdigest()
