"""Sends and receives with tags, and receives from any source, as Gloo has them.

The library matches first in, first out for each pair of ranks. So a message is two of its sends:
a header with the tag and the size, and then the bytes. A rank reads a peer's next header only while
it has a receive that could take the message. If none has its tag, the message is *unexpected*. Its
bytes then wait at the sender, and go to a buffer here only if a later message is needed first.

Every wait moves the matching on, and a thread does so where nobody waits.
"""

import array
import collections
import contextlib
import itertools
import os
import threading
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist

import colld
from colld._request import SPIN_SECONDS, await_any
from colld.pytorch import threads
from colld.pytorch.notices import Notices

_WINDOW = 64  # sends to one peer that the library has at a time; it blocks when it has too many


def _bytes(tensor: torch.Tensor, count: int) -> colld.Buffer:
    return colld.Buffer(tensor.data_ptr(), count, "uint8", True, tensor)


class Transfer:
    """A send or a receive of a contiguous tensor, with the methods of a Request."""

    def __init__(
        self, matcher: "Matcher", tensor: torch.Tensor, peer: int | None, tag: int, timeout: float
    ) -> None:
        self.tensor, self.peer, self.tag, self.timeout = tensor, peer, tag, timeout
        self.posted_at = time.monotonic()
        self.order = 0
        self._matcher = matcher
        self._started = threading.Event()
        self._request: colld.Request | None = None
        self._error: colld.Error | None = None
        self._buffered: torch.Tensor | None = None
        self._lock = threading.Lock()

    def start(self, request: colld.Request, buffered: torch.Tensor | None = None) -> None:
        self._request, self._buffered = request, buffered
        self._started.set()

    def fail(self, error: colld.Error) -> None:
        self._error = error
        self._started.set()

    def done(self) -> bool:
        if not self._started.is_set():
            self._matcher.advance()
        return self._started.is_set() and (not self._request or self._request.done())

    def wait(self, timeout: float | None = None) -> None:
        start = time.monotonic()
        while not self._started.is_set() and time.monotonic() - start < SPIN_SECONDS:
            self._matcher.advance()
        if not self._started.wait(timeout):
            raise TimeoutError(f"the operation has not ended after {timeout} s")
        if self._request:
            self._request.wait(timeout and timeout - (time.monotonic() - start))
        if self._error:
            raise self._error
        with self._lock, torch.inference_mode():
            if self._buffered is not None:
                own = self.tensor.as_strided([self.tensor.numel()], [1]).view(torch.uint8)
                own[: len(self._buffered)].copy_(self._buffered)
                self._buffered = None


@dataclass
class _Message:
    """One whose header has been read."""

    peer: int
    tag: int
    size: int
    request: colld.Request | None = None  # of its bytes, once they go to a buffer
    buffer: torch.Tensor | None = None


class Matcher:
    """Any thread may use it."""

    def __init__(self, comm: colld.Communicator, store: dist.Store) -> None:
        self._comm = comm
        self._lock = threading.RLock()  # A signal's handler may destroy the group.
        self._notices = Notices(store, comm.rank, comm.size, self.advance)
        self._orders = itertools.count()
        self._receives: dict[int | None, list[Transfer]] = {}  # unmatched, by source
        self._unexpected: list[_Message] = []
        self._in_the_way: dict[int, _Message] = {}  # each peer's last, while its bytes wait
        self._reading: dict[int, tuple[colld.Request, array.array[int]]] = {}
        self._headers_read: collections.Counter[int] = collections.Counter()
        self._unsent: dict[int, collections.deque[Transfer]] = {}
        self._sending: dict[int, collections.deque[colld.Request]] = {}
        self._wake: int | None = None  # the thread's eventfd, once it runs
        self._closed = False

    def post(self, transfer: Transfer, *, sends: bool) -> None:
        self._comm.check()
        with self._lock:
            if self._closed:
                raise colld.Error("the group has been destroyed")
            if sends:
                assert transfer.peer is not None
                self._unsent.setdefault(transfer.peer, collections.deque()).append(transfer)
            else:
                self._post_receive(transfer)
            self._advance()

    def advance(self) -> None:
        with self._lock:
            self._advance()

    def close(self) -> None:
        self._notices.close()
        with self._lock:
            self._closed = True
            if self._wake is not None:
                os.eventfd_write(self._wake, 1)

    def _advance(self) -> None:
        try:
            changed = [self._send(peer) for peer in list(self._unsent)]
            changed += [self._take_header(peer) for peer in list(self._reading)]
            changed += [self._read_header(peer) for peer in self._wanted() - self._reading.keys()]
            self._check_any_source()
        except colld.Error as error:
            self._fail_all(error)
            return
        if any(changed) and (self._reading or self._unsent):
            self._wake_thread()

    # --- Sends ---

    def _send(self, peer: int) -> bool:
        """Returns whether the thread has something new to wait for."""
        unsent, sending = self._unsent[peer], self._sending.setdefault(peer, collections.deque())
        while sending and sending[0].done():
            sending.popleft()
        was_open = len(sending) < _WINDOW
        while unsent and len(sending) < _WINDOW:
            send = unsent[0]
            how: colld.CallOptions = {"wait": False, "timeout": send.timeout}
            header = self._comm.send(array.array("q", [send.tag, send.tensor.nbytes]), peer, **how)
            sending.append(self._comm.send(_bytes(send.tensor, send.tensor.nbytes), peer, **how))
            unsent.popleft().start(sending[-1])
            self._notices.note_send(peer, header)
        if not unsent:
            del self._unsent[peer]
        return was_open or len(unsent) == 1

    # --- Receives ---

    def _post_receive(self, receive: Transfer) -> None:
        for index, message in enumerate(self._unexpected):
            if message.tag == receive.tag and receive.peer in (None, message.peer):
                return self._match(receive, self._unexpected.pop(index))
        receive.order = next(self._orders)
        return self._receives.setdefault(receive.peer, []).append(receive)

    def _wanted(self) -> set[int]:
        """The peers whose next header is needed."""
        peers = {peer for peer in self._receives if peer is not None}
        self._notices.listen(None in self._receives)
        if None in self._receives:
            sent = self._notices.sent.items()
            peers |= {peer for peer, count in sent if count > self._headers_read[peer]}
        return peers

    def _read_header(self, peer: int) -> bool:
        timeout = (self._receives.get(peer) or self._receives[None])[0].timeout
        if (message := self._in_the_way.pop(peer, None)) is not None:
            self._buffer(message, timeout)
        header = array.array("q", [0, 0])
        self._reading[peer] = self._comm.recv(header, peer, wait=False, timeout=timeout), header
        return True

    def _take_header(self, peer: int) -> bool:
        request, header = self._reading[peer]
        if not request.done():
            return False
        request.wait()
        del self._reading[peer]
        self._headers_read[peer] += 1
        message = self._in_the_way[peer] = _Message(peer, header[0], header[1])
        firsts = [
            next((one for one in self._receives.get(source, ()) if one.tag == message.tag), None)
            for source in (peer, None)
        ]
        if receive := min(filter(None, firsts), key=lambda one: one.order, default=None):
            self._withdraw(receive)
            self._match(receive, message)
        else:
            self._unexpected.append(message)
        return True

    def _withdraw(self, receive: Transfer) -> None:
        self._receives[receive.peer].remove(receive)
        if not self._receives[receive.peer]:
            del self._receives[receive.peer]

    def _match(self, receive: Transfer, message: _Message) -> None:
        receive.peer, room = message.peer, receive.tensor.nbytes
        try:
            if not message.request:
                del self._in_the_way[message.peer]
            if message.size > room:
                if not message.request:
                    self._buffer(message, receive.timeout)
                sender = self._comm._rank_name(message.peer)
                text = f"{sender} sent {message.size} bytes to a tensor of {room}"
                raise colld.Error(text, colld.Status.MISMATCH)
            request = message.request or self._comm.recv(
                _bytes(receive.tensor, message.size),
                message.peer,
                wait=False,
                timeout=receive.timeout,
            )
            receive.start(request, message.buffer)
        except colld.Error as error:
            receive.fail(error)

    def _buffer(self, message: _Message, timeout: float) -> None:
        message.buffer = torch.empty(message.size, dtype=torch.uint8, device="cpu")
        buffer = _bytes(message.buffer, message.size)
        message.request = self._comm.recv(buffer, message.peer, wait=False, timeout=timeout)

    def _check_any_source(self) -> None:
        """Such a receive has no call that could fail. The backlog's polling brings us here."""
        for receive in list(self._receives.get(None, ())):
            self._comm.check()
            error = self._notices.error
            if time.monotonic() - receive.posted_at > receive.timeout:
                text = f"no rank sent tag {receive.tag} within {receive.timeout} s"
                error = colld.Error(text, colld.Status.TIMEOUT)
            if error:
                self._withdraw(receive)
                receive.fail(error)

    def _fail_all(self, error: colld.Error) -> None:
        for transfer in itertools.chain(*self._receives.values(), *self._unsent.values()):
            transfer.fail(error)
        for table in (self._receives, self._unsent, self._reading):
            table.clear()
        self._notices.listen(False)

    # --- The thread ---

    def _wake_thread(self) -> None:
        if self._wake is not None:
            os.eventfd_write(self._wake, 1)
        elif not self._closed:
            self._wake = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            threads.start(self._run, self.close)

    def _run(self) -> None:
        wake = self._wake
        assert wake is not None
        while not self._closed:
            with self._lock:
                self._advance()
                with contextlib.suppress(BlockingIOError):
                    os.eventfd_read(wake)
                requests = [request for request, _ in self._reading.values()]
                requests += [self._sending[peer][0] for peer in self._unsent]
            if not self._closed:
                await_any(requests, None, wake)
        with self._lock:
            os.close(wake)
            self._wake = None
