"""What a job's ranks agree on at a repair or a shrink, and how its groups meet from then on.

PyTorch's store often lives in rank 0, which may be the lost one. So nothing here needs it.
"""

import array
import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import colld


def _gather(comm: colld.Communicator, own: bytes) -> list[bytes]:
    counts = array.array("q", [0] * comm.size)
    comm.allgather(array.array("q", [len(own)]), counts)
    joined = bytearray(sum(counts))
    comm.allgather(own, joined, counts=counts)
    return bytes(joined).split(b"\n")[:-1]


@dataclass
class Epoch:
    """It lasts until the next repair or shrink. The default group keeps it."""

    identity: bytes  # from rank 0
    vacant: set[str]  # the keys of the groups that other ranks have, and this one has yet to make
    held: set[str]  # "RANK KEY" for each group that a rank had

    @classmethod
    def begin(cls, comm: colld.Communicator, keys: Iterable[str] = ()) -> Self:
        """A collective call. `keys` are those of this rank's groups."""
        own = set(keys)
        lines = [colld.create_id().hex() if comm.rank == 0 else ""]
        lines += (f"{comm.rank} {key}" for key in own)
        identity, *theirs = _gather(comm, "".join(f"{line}\n" for line in lines).encode())
        held = {line.decode() for line in theirs if line}
        vacant = {line.split(" ", 1)[1] for line in held} - own
        return cls(bytes.fromhex(identity.decode()), vacant, held)

    def newcomers(self, key: str, global_ranks: Iterable[int]) -> list[int]:
        """The ranks of a group that spares have taken."""
        return [i for i, rank in enumerate(global_ranks) if f"{rank} {key}" not in self.held]

    def identity_of(self, key: str) -> bytes:
        """An id is a prefix, a space and a name, of which only the random number changes here."""
        digest = hashlib.sha256(self.identity + key.encode()).hexdigest()[:16]
        return re.sub(rb"[0-9a-f]{16}", digest.encode(), self.identity, count=1)

    def spares_of(self, key: str) -> str:
        """A name under which only this repair's spares wait, and none that are still idle."""
        return self.identity_of(key).split(b"\0")[0].split(b" ", 1)[1].decode()
