"""rank.py LIBRARY sleeps|holds: a rank that is late for a barrier until the file "go" exists."""

import ctypes
import os
import sys
import time


def load_batch() -> None:
    os.write(1, b"running\n")
    if sys.argv[2] == "holds":  # A PyDLL keeps the GIL during its calls.
        ctypes.PyDLL(None).open(b"go", os.O_RDONLY)
    while not os.access("go", os.F_OK):
        time.sleep(0.02)


library = ctypes.CDLL(sys.argv[1])
client, comm = ctypes.c_void_p(), ctypes.c_void_p()
assert not library.coll_connect(None, ctypes.byref(client))
assert not library.coll_comm_join_env(client, None, None, ctypes.byref(comm))
if library.coll_comm_rank(comm):
    load_batch()
else:
    os.write(1, b"running\n")
assert not library.coll_barrier(comm, None)
os.write(1, b"its end is right\n")  # One write: the ranks share the file.
