"""A rank of test_torch.py. It compares each call of torch.distributed with what it should give."""

import contextlib
import os
import sys
import weakref
from datetime import timedelta
from pathlib import Path

if sys.argv[1] == "first":
    import tensorlane

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from harness import eventually, raises
from torch.distributed import ReduceOp
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tensorlane

DEVICE = os.environ.get("DEVICE", "cpu")
if DEVICE == "cuda":
    torch.set_default_device(DEVICE)
    # The bundle's machine may have an older PyTorch.
    vars(dist).setdefault("all_gather_single", dist.all_gather_into_tensor)
    vars(dist).setdefault("reduce_scatter_single", dist.reduce_scatter_tensor)
dist.init_process_group("tensorlane", device_id=0 if DEVICE == "cuda" else None)
RANK = dist.get_rank()
SIZE = dist.get_world_size()
NEXT = (RANK + 1) % SIZE
PREVIOUS = (RANK - 1) % SIZE


def of(rank, dtype=torch.float32, rows=2 * SIZE, columns=300):
    values = torch.randint(0, 4, (rows, columns), generator=torch.manual_seed(rank), device="cpu")
    return values.to(DEVICE).to(dtype)


def same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def collectives(dtype, later, strided, columns=300):
    def call(function, *arguments, **options):
        work = function(*arguments, **options, async_op=later)
        assert not later or (work.wait() and work.is_completed())

    def own():
        return parts[RANK].T.contiguous().T if strided else parts[RANK].clone()

    parts = torch.stack([of(rank, dtype, columns=columns) for rank in range(SIZE)])
    total = parts.sum(0).to(dtype)
    for op, want in [(ReduceOp.SUM, total), (ReduceOp.MAX, parts.amax(0))]:
        call(dist.all_reduce, x := own(), op)
        same(x, want)
        call(dist.reduce, x := own(), 1, op)
        same(x, want if RANK == 1 else parts[RANK])
    call(dist.broadcast, x := own(), 1)
    same(x, parts[1])
    call(dist.all_gather, rows := [own() for _ in parts], own())
    same(torch.stack(rows), parts)
    call(dist.all_gather_single, joined := torch.empty_like(parts).flatten(0, 1), own())
    same(joined, parts.flatten(0, 1))
    call(dist.reduce_scatter, x := own()[:2], list(own().chunk(SIZE)))
    same(x, total.chunk(SIZE)[RANK])
    call(dist.reduce_scatter_single, x := own()[:2], own())
    same(x, total.chunk(SIZE)[RANK])
    swapped = torch.cat([it.chunk(SIZE)[RANK] for it in parts])
    call(dist.all_to_all_single, x := own(), own())
    same(x, swapped)
    call(dist.all_to_all, list((x := own()).chunk(SIZE)), list(own().chunk(SIZE)))
    same(x, swapped)
    call(dist.gather, own(), rows := [own() for _ in parts] if RANK == 0 else None)
    same(torch.stack(rows or list(parts)), parts)
    call(dist.scatter, x := own(), list(parts.flip(0)) if RANK == 0 else None, 0)
    same(x, parts[SIZE - 1 - RANK])
    call(dist.barrier)


def uneven_and_objects():
    splits = [rank + RANK for rank in range(SIZE)]
    out = torch.empty(sum(splits))
    dist.all_to_all_single(out, torch.full_like(out, RANK), splits, splits)
    same(out, torch.arange(float(SIZE)).repeat_interleave(torch.tensor(splits)))
    dist.all_gather_object(names := [None] * SIZE, "r" * RANK)
    assert names == ["r" * rank for rank in range(SIZE)]
    future = dist.all_reduce(torch.tensor([3.0 * RANK]), ReduceOp.AVG, async_op=True).get_future()
    same(future.wait(), [torch.tensor([1.5 * (SIZE - 1)])])
    dist.all_reduce(x := torch.tensor([1j]))
    same(x, torch.tensor([SIZE * 1j]))


def what_gloo_refuses():
    for least in 0, 1 << 16:
        rows = [torch.zeros(least + rank) for rank in range(SIZE)]
        dist.all_gather(rows, torch.full([least + RANK], 1.0 + RANK))
        same(rows, [torch.full([least + rank], 1.0 + rank) for rank in range(SIZE)])
    bits = of(RANK, torch.int32)
    dist.broadcast(bits.view(torch.float4_e2m1fn_x2), 0)
    same(bits, of(0, torch.int32))
    if torch.__version__ >= (2, 16):
        dist.gather_single(of(RANK), joined := torch.cat([of(0)] * SIZE), 0)
        same(joined, torch.cat([of(rank * (RANK == 0)) for rank in range(SIZE)]))


def lazy_views_are_read_and_written():
    def negated(rank):
        return torch._neg_view(-of(rank))

    dist.send(negated(RANK), NEXT)
    dist.recv(x := of(RANK), PREVIOUS)
    same(x, of(PREVIOUS))
    # From 2.14, PyTorch gives every backend a copy of such a view.
    if torch.__version__ >= (2, 14):
        return
    for later in False, True:
        work = dist.all_reduce(x := negated(RANK), async_op=later)
        assert not later or work.wait()
        same(x.resolve_neg(), sum(of(rank) for rank in range(SIZE)))
    dist.all_gather_single(x := torch.cat([negated(0)] * SIZE)._neg_view(), negated(RANK))
    same(x.resolve_neg(), torch.cat([of(rank) for rank in range(SIZE)]))
    dist.send(negated(RANK), NEXT)
    dist.recv(x := negated(RANK), PREVIOUS)
    same(x.resolve_neg(), of(PREVIOUS))


def transfers_have_futures():
    def then_receive(first):
        second = dist.irecv(torch.zeros(4, device=DEVICE)[::2], PREVIOUS, tag=9).get_future()
        return first.value()[0] + second.wait()[0][0]

    work = dist.irecv(torch.zeros(1), PREVIOUS, tag=8)
    both = work.get_future().then(then_receive)
    assert not both.done()
    dist.barrier()
    for tag in 8, 9:
        same(dist.isend(x := torch.tensor([1.0 * tag]), NEXT, tag=tag).get_future().wait(), [x])
    assert work.wait() and work.get_future().done() and both.wait() == 17
    brief = dist.new_group(timeout=timedelta(seconds=0.1))
    with raises(RuntimeError, "timed out"):
        dist.irecv(x, PREVIOUS, brief).get_future().wait()
    dist.barrier()
    brief.set_timeout(timedelta(seconds=100))
    dist.send(torch.ones(1), NEXT, brief)
    dist.recv(x, PREVIOUS, brief)
    assert x == 1


def asynchronous_calls_time_out_however_they_are_awaited():
    def poll(work):
        while not work.is_completed():
            pass
        assert not work.is_success()
        raise work.exception()

    for wait in poll, lambda work: work.wait(), lambda work: work.get_future().wait():
        brief = dist.new_group(timeout=timedelta(seconds=0.2))
        if RANK == 0:
            with raises(RuntimeError, "timed out after 0.2 s waiting for rank 1"):
                wait(dist.all_reduce(torch.zeros(1), group=brief, async_op=True))
    group = dist.new_group()
    if RANK == 0:
        work = dist.all_reduce(x := torch.ones(1), group=group, async_op=True)
        with raises(TimeoutError, "has not ended"):
            work.wait(timedelta(seconds=0.01))
    dist.barrier()
    assert (
        (work.wait() and x == SIZE)
        if RANK == 0
        else not dist.all_reduce(torch.ones(1), group=group)
    )


def calls_need_no_thread_and_keep_no_tensor():
    def thread_names():
        for path in Path("/proc/self/task").glob("*/comm"):
            with contextlib.suppress(OSError):
                yield path.read_text().strip()

    # Those of earlier calls' futures end once they are idle.
    eventually(lambda: "tl-collective" not in thread_names())
    tensors = [torch.ones(3) for _ in range(8)]
    works = [dist.all_reduce(it, async_op=True) for it in tensors]
    assert all(it.wait() for it in works) and "tl-collective" not in thread_names()
    same(dist.all_reduce(tensors[0], async_op=True).get_future().wait()[0][0].item(), 1.0 * SIZE**2)
    dist.barrier()
    kept = [weakref.ref(it) for it in tensors]
    del tensors, works
    eventually(lambda: not any(it() is not None for it in kept))


def float8_is_moved():
    parts = torch.stack([of(rank, torch.float8_e4m3fn) for rank in range(SIZE)])
    dist.broadcast(x := parts[RANK].clone(), 1)
    same(x.float(), parts[1].float())
    dist.all_gather_single(joined := torch.empty_like(parts).flatten(0, 1), parts[RANK])
    same(joined.float(), parts.flatten(0, 1).float())
    dist.send(parts[RANK], NEXT)
    dist.recv(x, PREVIOUS)
    same(x.float(), parts[PREVIOUS].float())


def point_to_point():
    big = of(RANK, torch.bfloat16, 500)
    outs = [big * 0, big.T * 0]
    receives = [dist.irecv(x, PREVIOUS, tag=tag) for tag, x in enumerate(outs)]
    assert not receives[0].is_completed()
    dist.barrier()
    dist.send(big.T, NEXT, tag=1)
    dist.isend(big, NEXT).wait()
    assert all(it.wait() for it in receives)
    same(outs, [want := of(PREVIOUS, torch.bfloat16, 500), want.T])
    ops = [
        dist.P2POp(dist.irecv, x := torch.zeros(1), NEXT),
        dist.P2POp(dist.isend, x + RANK, PREVIOUS),
    ]
    assert all(it.wait() for it in dist.batch_isend_irecv(ops)) and x == NEXT
    if RANK == 0:
        assert sorted((dist.recv(x, tag=2), int(x)) for _ in range(1, SIZE)) == [
            (rank, 10 * rank) for rank in range(1, SIZE)
        ]
    else:
        dist.send(torch.tensor([10.0 * RANK]), 0, tag=2)


def receives_match_in_the_order_posted():
    outs = [torch.zeros(2) for _ in range(3)] + [torch.zeros(4)[::2]]
    sources = [None, PREVIOUS, None, None]
    receives = [dist.irecv(x, source, tag=3) for x, source in zip(outs, sources, strict=True)]
    dist.barrier()
    for number in range(4):
        dist.send(torch.full([2], float(number)), NEXT, tag=3)
    assert all(it.wait() for it in reversed(receives))
    assert [int(x[1]) for x in outs] == [0, 1, 2, 3]
    assert receives[0]._source_rank() == PREVIOUS


def a_receive_that_times_out_consumes_nothing():
    brief = dist.new_group(timeout=timedelta(seconds=0.2))
    x = torch.zeros(1)
    kept = []
    for receive in (
        lambda: dist.recv(x, PREVIOUS, brief),
        lambda: dist.recv(x, None, brief),
        lambda: dist.irecv(x, PREVIOUS, brief).wait(timedelta(seconds=0.01)),
    ):
        with raises(TimeoutError, "timed out") as caught:
            receive()
        kept.append(caught)
    work = dist.irecv(x, PREVIOUS, brief)
    with raises(TimeoutError, "timed out"):
        work.wait(timedelta(seconds=0.01))
    dist.barrier()
    dist.send(torch.ones(1), NEXT, brief)
    assert work.wait(timedelta(seconds=60)) and x == 1


def later_calls_see_what_earlier_ones_write():
    x = torch.ones(SIZE)
    out = torch.zeros(1)
    sent = [torch.zeros(SIZE), torch.zeros(SIZE)]
    # Rank 0 has made all its calls before the first can end.
    if RANK:
        dist.recv(out, 0, tag=4)
    works = [dist.all_reduce(x, async_op=True)]
    works += [dist.reduce_scatter(out, list(x.split(1)), async_op=True)]
    works += [dist.isend(x, NEXT, tag=5), dist.isend(torch.zeros(SIZE), NEXT, tag=5)]
    for rank in range(1, SIZE if RANK == 0 else 0):
        dist.send(torch.zeros(1), rank, tag=4)
    works += [dist.irecv(it, PREVIOUS, tag=5) for it in sent]
    assert all(it.wait() for it in works)
    assert (out.item(), sent[0].min(), sent[1].max()) == (SIZE * SIZE, SIZE, 0)


def callbacks_and_the_program_see_each_others_calls():
    def held_until_rank_0_has(begin):
        """Rank 0 makes its calls before the first of them can end."""
        if RANK:
            dist.recv(torch.zeros(1), 0, tag=6)
        begun = begin()
        for rank in range(1, SIZE if RANK == 0 else 0):
            dist.send(torch.zeros(1), rank, tag=6)
        return begun

    def start():
        return dist.all_reduce(torch.ones(1), async_op=True)

    def after_unfinished_calls():
        def callback(_):
            dist.all_reduce(large)
            dist.send(rows[0], NEXT, tag=7)

        first = start()
        dist.all_reduce(large, async_op=True)
        dist.all_gather(rows, torch.ones(2), async_op=True)
        return first.get_future().then(callback)

    def before_the_programs_next():
        future = start().get_future().then(lambda _: dist.all_reduce(large))
        return future, dist.all_gather(copies, large, async_op=True)

    large = torch.ones(1 << 20)
    rows = [torch.zeros(2) for _ in range(SIZE)]
    held_until_rank_0_has(after_unfinished_calls).wait()
    dist.recv(sent := torch.zeros(2), PREVIOUS, tag=7)
    assert (large == SIZE**2).all() and (sent == 1).all()
    copies = [torch.zeros_like(large) for _ in range(SIZE)]
    for it in held_until_rank_0_has(before_the_programs_next):
        it.wait()
    assert all((it == SIZE**3).all() for it in copies)


def a_callback_waits_for_a_later_call():
    def begin(wait, timeout):
        group = dist.new_group(timeout=timedelta(seconds=100))
        if RANK:
            dist.barrier()
        first = dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()
        if RANK == 0:
            group.set_timeout(timedelta(seconds=timeout))
        work = dist.all_reduce(x := torch.ones(1), group=group, async_op=True)
        future = work.get_future()
        waiting = first.then(lambda _: wait(work, future) and x.item())
        if RANK == 0:
            dist.barrier()
        return waiting

    for wait in lambda work, _: work.wait(), lambda _, future: future.wait():
        assert begin(wait, 100).wait() == SIZE
    # Nothing tells that this wait is for a later call.
    waiting = begin(lambda _, future: RANK or torch.futures.wait_all([future]), 0.3)
    if RANK == 0:
        with raises(RuntimeError, "behind a future's callback"):
            waiting.wait()
    dist.barrier()


def a_future_behind_another_times_out():
    group = dist.new_group()
    if RANK:
        dist.barrier()
    works = [dist.all_reduce(torch.ones(1), group=group, async_op=True)]
    works[0].get_future()
    if RANK == 0:
        group.set_timeout(timedelta(seconds=1))
        future = dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()
        dist.barrier()
        with raises(RuntimeError, "timed out after 1.0 s waiting for rank 1"):
            future.wait()
    dist.barrier()


def expanded_destinations():
    dist.all_reduce(x := torch.full([1], 1.0 + RANK).expand(2, 3))
    same(x, torch.full([2, 3], SIZE * (SIZE + 1) / 2))
    dist.broadcast(x := of(RANK)[0].expand(2, -1), 1, async_op=True).wait()
    same(x, of(1)[0].expand(2, -1))
    group = dist.new_group()
    with (
        raises(ValueError, "expanded view") if RANK == 1 else contextlib.suppress(tensorlane.Error)
    ):
        dist.broadcast(torch.zeros(1).expand(2) if RANK == 1 else torch.arange(2.0), 0, group)


def a_send_waits_only_for_the_call_that_writes_its_tensor():
    x = torch.ones(2)
    y = torch.ones(2)
    if RANK == 0:
        works = [dist.all_reduce(it, async_op=True) for it in (x, y)]
        send = dist.isend(x, 1)
    dist.barrier(aside := dist.new_group())
    if RANK == 0:
        assert all(it.wait() for it in (send, *works))
        return dist.barrier(aside)
    dist.all_reduce(x)
    if RANK == 1:
        dist.recv(y, 0)
        assert (y == SIZE).all()
    dist.all_reduce(y)
    dist.barrier(aside)


def a_send_does_not_wait_for_a_call_that_only_reads_its_tensor():
    x = torch.full([2], float(RANK))
    if RANK == 1:
        dist.recv(torch.zeros(2), 0)
    work = dist.broadcast(x, 0, async_op=True)
    if RANK == 0:
        dist.send(x, 1)
    assert work.wait() and not x.any()
    with torch.inference_mode():
        dist.reduce_scatter(out := torch.zeros(2), [x + 1] * SIZE, async_op=True).wait()
    assert (out == SIZE).all()


def a_call_s_own_timeout_covers_the_calls_before_it():
    group = dist.new_group()
    if RANK == 0:
        work = dist.all_reduce(torch.zeros(1), group=group, async_op=True)
        with raises(TimeoutError, ""):
            dist.barrier(group, timeout=timedelta(seconds=0.1))
        with raises(tensorlane.Error, ""):
            work.wait()
    dist.barrier()


def a_group_s_timeout_can_be_changed():
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=0.1))
    with raises(TimeoutError, "timed out"):
        dist.recv(torch.zeros(1), PREVIOUS, group)
    dist.barrier()


def subgroups_and_failures():
    ends = dist.new_group([0, SIZE - 1])
    brief = dist.new_group(timeout=timedelta(seconds=0.5))
    if RANK in (0, SIZE - 1):
        dist.broadcast(x := torch.tensor([RANK]), SIZE - 1, ends)
        dist.send(x, SIZE - 1, ends) if RANK == 0 else dist.recv(x, 0, ends)
        assert x == SIZE - 1 and dist.get_backend(ends) == "tensorlane"
    if RANK == 0:
        with raises(TimeoutError, "rank 1"):
            dist.barrier(brief)
        with raises(TimeoutError, "rank 1"):
            dist.recv(torch.zeros(1), 1, brief)
    dist.barrier()
    work = dist.all_reduce(torch.zeros(1 + RANK), group=dist.new_group(), async_op=True)
    with raises(RuntimeError, "of float32"):
        work.get_future().wait()
    with raises(tensorlane.InvalidArgumentError, "of float32"):
        work.wait()
    with raises(ValueError, "BAND"):
        dist.all_reduce(torch.zeros(1), ReduceOp.BAND)
    dist.all_reduce(x := torch.ones(1), group=dist.new_group(backend="gloo"))
    assert x == SIZE


def mismatched_exchanges():
    x = torch.zeros(1)
    rows = [torch.zeros(1)] * SIZE
    splits = [2, 0, *[1] * (SIZE - 2)]
    for first, others, words in [
        (dist.barrier, lambda g: dist.gather(x, dst=0, group=g), "barrier"),
        (
            lambda g: dist.scatter(x, rows, 0, g),
            lambda g: dist.scatter(torch.zeros(RANK + 1), None, 0, g),
            "scatter",
        ),
        (
            lambda g: dist.all_to_all_single(torch.zeros(SIZE), torch.ones(SIZE), splits, group=g),
            lambda g: dist.all_to_all_single(torch.zeros(SIZE), torch.ones(SIZE), group=g),
            "does not expect the sizes",
        ),
    ]:
        group = dist.new_group()
        for call in (others if RANK else first, dist.barrier):
            with raises(tensorlane.Error, words):
                call(group)


def one_members_wrong_argument():
    def reduce(group, is_wrong):
        dist.all_reduce(torch.ones(1), ReduceOp.BOR if is_wrong else ReduceOp.SUM, group)

    def gather(group, is_wrong):
        dist.all_gather_into_tensor(torch.zeros(SIZE + is_wrong), torch.ones(1), group)

    def exchange(group, is_wrong):
        dist.all_to_all_single(torch.zeros(SIZE), torch.ones(SIZE + is_wrong), group=group)

    for call in (reduce, gather, exchange):
        group = dist.new_group()
        for is_wrong in (RANK == 0, False):
            with raises((tensorlane.Error, RuntimeError), ""):
                call(group, is_wrong)
    group = dist.new_group()
    with raises(ValueError, "BOR"):
        reduce(group, True)
    dist.all_reduce(x := torch.ones(1), group=group)
    assert x == SIZE


def what_training_needs():
    def chained(first):
        return dist.all_reduce(first.value()[0], async_op=True).get_future().wait()[0]

    futures = [
        dist.all_reduce(torch.ones(n), async_op=True).get_future().then(chained) for n in (1, 2, 3)
    ]
    same([it.wait() for it in futures], [torch.full([n], SIZE * SIZE * 1.0) for n in (1, 2, 3)])
    table = DistributedDataParallel(torch.nn.Embedding(SIZE + 1, 2, sparse=True))
    table(torch.arange(RANK + 1)).sum().backward()
    want = torch.arange(SIZE, -1, -1.0)[:, None].expand(-1, 2) / SIZE
    torch.testing.assert_close(table.module.weight.grad.to_dense(), want)
    everyone = dist.group.WORLD
    x = torch.arange(float(SIZE))
    same(functional.all_gather_tensor(x, 0, everyone) + 0, x.repeat(SIZE))
    same(functional.reduce_scatter_tensor(x, "sum", 0, everyone) + 0, x[[RANK]] * SIZE)


def sharded_training_matches_one_process():
    def losses(is_sharded):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*[torch.nn.Linear(500, 500) for _ in range(3)])
        for part in [*model, model] if is_sharded else []:
            fully_shard(part)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        batch = torch.rand(4, 500)
        for _ in range(3):
            optimizer.zero_grad()
            (loss := model(batch).square().mean()).backward()
            optimizer.step()
            yield loss.detach()

    torch.testing.assert_close(list(losses(True)), list(losses(False)))


def arrays_and_loaders():
    world = tensorlane.join()
    assert (world.rank, world.size) == (RANK, SIZE)
    tensor = world.zeros((500, 4), torch.bfloat16)
    torch.from_dlpack(tensor).fill_(RANK)
    world.publish("model", {"w": torch.nn.Parameter(of(RANK)).T, "t": tensor.torch()}, 0)
    batches = torch.utils.data.DataLoader(tensor.torch(), 100, num_workers=2)
    assert [int(it.max()) for it in batches] == [RANK] * 5
    with world.open(NEXT, "model", at_least=0) as held:
        same(held.fetch("w", out=torch.nn.Parameter(of(RANK).T)).data, of(NEXT).T)
        same(held.fetch("t").torch(), torch.full_like(tensor.torch(), NEXT))
    freed = torch.zeros(4096)[1024:]
    negated = torch.tensor([1 + 2j]).conj().imag
    freed.untyped_storage().resize_(0)
    for wrong in (torch.zeros(2, device="meta"), torch.eye(2).to_sparse(), freed, negated):
        with raises((TypeError, ValueError, BufferError, RuntimeError), ""):
            world.send(NEXT, "x", wrong)
    dist.barrier()


for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.bool):
    for later in (False, True):
        collectives(dtype, later, strided=later == (dtype is torch.float32))
uneven_and_objects()
what_gloo_refuses()
lazy_views_are_read_and_written()
transfers_have_futures()
asynchronous_calls_time_out_however_they_are_awaited()
float8_is_moved()
point_to_point()
receives_match_in_the_order_posted()
a_receive_that_times_out_consumes_nothing()
later_calls_see_what_earlier_ones_write()
a_send_does_not_wait_for_a_call_that_only_reads_its_tensor()
callbacks_and_the_program_see_each_others_calls()
a_callback_waits_for_a_later_call()
a_future_behind_another_times_out()
expanded_destinations()
a_group_s_timeout_can_be_changed()
subgroups_and_failures()
mismatched_exchanges()
one_members_wrong_argument()
what_training_needs()
if DEVICE == "cuda":
    # These are too large to go through the host.
    for later in (False, True):
        collectives(torch.bfloat16, later, strided=later, columns=70_001)
    sharded_training_matches_one_process()
else:
    a_call_s_own_timeout_covers_the_calls_before_it()
    # A GPU's calls run one at a time.
    a_send_waits_only_for_the_call_that_writes_its_tensor()
    calls_need_no_thread_and_keep_no_tensor()
    arrays_and_loaders()
dist.destroy_process_group()
if "TORCHELASTIC_RUN_ID" in os.environ:
    dist.init_process_group("tensorlane")
    uneven_and_objects()
os.write(1, b"finished\n")
