"""Sends and receives. The library matches them, in the order in which they were posted."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from functools import partial

from torch import Tensor

from .._errors import CancelledError, DeadlineExceededError, Error
from .._native import Pending
from .collectives import Collective
from .compiling import not_compiled
from .joining import Membership
from .profiling import Event, is_profiling
from .sequence import Sequence
from .streams import after_current_stream, gpu_of
from .tensors import Tensors, copy, is_lazy, readable
from .timeouts import Deadline, seconds
from .work import Work

# While more bytes than this have been sent and not received, a send waits for its receiver.
_MOST_AHEAD = 256 << 20

# The threads that run the callbacks of transfers' futures.
watchers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
# Once it is set, they stop waiting. They look at it this often.
exiting = threading.Event()
_EXIT_CHECK = 0.2


class Transfers:
    """Those of one group."""

    def __init__(self, membership: Membership, sequence: Sequence) -> None:
        self._world = membership.shared.world
        self._membership = membership
        self._sequence = sequence
        # By rank and tag, the last send that had to wait for a collective.
        self._deferred: dict[tuple[int, int], Collective] = {}
        # The large sends that may not have been received, with their bytes.
        self._ahead: list[tuple[Pending, int]] = []

    def send(self, tensors: Tensors, rank: int, tag: int) -> Work:
        timeout = self._sequence.timeout
        event = Event("send", tensors) if is_profiling() else None

        def start() -> Pending:
            to = self._membership.ranks[rank]
            return self._world.start_send(
                to, self._name(tag), readable(tensors[0]), timeout=timeout
            )

        # It follows a collective that writes its input, and later sends must not overtake it.
        earlier = self._sequence.writer_of(tensors)
        if self._sequence.is_own_thread():
            if earlier:
                earlier.wait()
        elif earlier := earlier or self._deferred_sends().get((rank, tag)):
            self._deferred[rank, tag] = work = self._sequence.follow(earlier, tensors, start, event)
            return work
        sending = start()
        if tensors[0].nbytes >= _MOST_AHEAD >> 10:
            self._ahead = [it for it in self._ahead if not it[0].is_ready()]
            self._ahead.append((sending, tensors[0].nbytes))
            if sum(it[1] for it in self._ahead) > _MOST_AHEAD:
                return Transfer(tensors, event, sending, timeout)
        return Work(tensors, event).end()

    def has_deferred_sends(self) -> bool:
        return bool(self._deferred_sends())

    def _deferred_sends(self) -> dict[tuple[int, int], Collective]:
        if self._deferred:
            self._deferred = {key: it for key, it in self._deferred.items() if not it.has_ended}
        return self._deferred

    def receive(self, tensors: Tensors, rank: int | None, tag: int) -> Work:
        """From any other member, if no rank is given."""
        ranks = self._membership.ranks
        name = self._name(tag)
        post: Callable[[Tensor], Pending]
        if rank is None:
            others = [it for it in ranks if it != self._world.rank]
            post = partial(self._world.start_recv_any, name, sources=others, prefix=True)
        else:
            post = partial(self._world.start_recv, ranks[rank], name, prefix=True)
        call = "recvAnySource" if rank is None else "recv"
        event = Event(call, tensors) if is_profiling() else None
        return Receive(tensors, event, post, ranks, self._sequence.timeout)

    def _name(self, tag: int) -> str:
        return f"{self._membership.name} tag {tag}"


class Transfer(Work):
    """Whoever waits for it finishes it."""

    is_transfer = True

    def __init__(
        self, tensors: Tensors, event: Event | None, pending: Pending, timeout: float | None
    ) -> None:
        super().__init__(tensors, event)
        self._pending = pending
        self._timeout = timeout
        self._turn = threading.Lock()

    def _finish(self, timeout: float | None) -> None:
        self._pending.wait(timeout)

    def _withdraw(self) -> None:
        """For a transfer that has had its time."""

    def settle(self, limit: Deadline) -> None:
        if limit.timeout is None:
            limit = Deadline(self._timeout)
        left = limit.left()
        if not self._turn.acquire(timeout=-1 if left is None else left):
            raise DeadlineExceededError(f"the transfer has not ended after {left} s")
        try:
            if not self.has_ended:
                self._finish(limit.left())
                self.end()
        except DeadlineExceededError:
            raise
        except Error as error:
            # What a signal's handler raises passes by, and the transfer goes on.
            self.end(error)
        finally:
            self._turn.release()

    def watch(self, announce: Callable[[], object]) -> None:
        """A callback may wait for any other future, so each has a thread."""

        def settle_and_announce() -> None:
            try:
                self._settle_unless_exiting()
            except Exception as error:  # noqa: BLE001
                with self._turn:
                    if not self.has_ended:
                        self._withdraw()
                        self.end(error)
            announce()

        thread = threading.Thread(target=settle_and_announce, name="tl-future", daemon=True)
        thread.start()
        watchers.add(thread)

    def _settle_unless_exiting(self) -> None:
        """A closing world goes on serving a send, whose future would hold up a failing exit."""
        limit = Deadline(self._timeout)
        while not self.has_ended:
            if exiting.is_set():
                raise CancelledError("the process is exiting")
            if limit.left() == 0:
                raise DeadlineExceededError(f"the transfer timed out after {self._timeout} s")
            with contextlib.suppress(DeadlineExceededError):
                self.settle(Deadline(_EXIT_CHECK))


@not_compiled
class Receive(Transfer):
    """`post` starts a receive into an array's first elements. `ranks` are the members' in the world."""

    def __init__(
        self,
        tensors: Tensors,
        event: Event | None,
        post: Callable[[Tensor], Pending],
        ranks: list[int],
        timeout: float | None,
    ) -> None:
        out = tensors[0].detach()
        array = self._array = readable(out).contiguous()
        self._copy_back = None
        if is_lazy(out) or not out.is_contiguous():
            self._copy_back = after_current_stream(gpu_of([out]), "recv", lambda: copy(out, array))
        self._post = post
        self._ranks = ranks
        self._is_posted = True
        super().__init__(tensors, event, post(self._array), timeout)

    def _finish(self, timeout: float | None) -> None:
        if not self._is_posted:
            self._pending = self._post(self._array)
            self._is_posted = True
        self._pending.wait(timeout)
        if self._copy_back:
            self._copy_back()

    def _withdraw(self) -> None:
        self._pending._cancel()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """A traceback keeps its frames' variables, and must not keep a receive ahead of the retry."""
        is_bounded = seconds(timeout, None) is not None
        is_settled_here = not self.has_ended and self._future is None
        try:
            return super().wait(timeout)
        except BaseException as error:  # noqa: BLE001
            if is_settled_here and self._turn.acquire(blocking=False):
                # With no timeout this may be `dist.recv`, whose frame has the work.
                has_arrived = self._pending._source() is not None
                if (has_arrived or not is_bounded) and self._pending._cancel():
                    # Another wait posts it again.
                    self._is_posted = False
                    self.has_ended = False
                self._turn.release()
            del self
            raise error.with_traceback(None) from None

    def source_rank(self) -> int:
        source = self._pending._source()
        return -1 if source is None else self._ranks.index(source)
