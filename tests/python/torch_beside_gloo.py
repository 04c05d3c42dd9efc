"""A rank of test_torch.py. It runs each program on Gloo and on tensorlane, and compares the results.

The default group is Gloo's, so ours is a subgroup of another backend's job. Nothing imports tensorlane.
"""

import os
import sys
import tempfile
import threading
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

warnings.simplefilter("ignore")
dist.init_process_group("gloo")
RANK = dist.get_rank()
SIZE = dist.get_world_size()
NEXT = (RANK + 1) % SIZE
PREVIOUS = (RANK - 1) % SIZE
IS_NATIVE = torch.__version__ >= (2, 14)
# Parts of this many float32 take a step each.
LARGE = 1 << 16


def of(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(100 * seed + RANK)
    return torch.randint(1, 8, shape, generator=generator).to(dtype)


def polled(work):
    while not work.is_completed():
        pass
    assert work.is_success() and work.wait()


def every_op(group):
    bitwise = ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR
    for dtype in torch.bool, torch.uint8, torch.int64, torch.float16, torch.float64:
        ops = ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX
        for op in ops + (() if dtype.is_floating_point else bitwise):
            # Gloo adds bools as bytes, which PyTorch then reads as true.
            dist.all_reduce(x := (of(9) - 4).abs().to(dtype), op, group)
            yield x.view(torch.uint8) != 0 if dtype is torch.bool else x
    dist.all_reduce(x := of(5) * SIZE, ReduceOp.AVG, group)
    yield x


def coalesced(group):
    dist.all_reduce_coalesced(xs := [of(3), of(2, 4, seed=1), of(0)], group=group)
    yield xs
    dist.all_reduce_coalesced([x := of(3), x], group=group, async_op=True).wait()
    yield x
    outputs = [[torch.zeros(3), torch.zeros(2, 2)] for _ in range(SIZE)]
    dist.all_gather_coalesced(outputs, [of(3), of(2, 2)], group, async_op=True).wait()
    yield outputs
    with dist._coalescing_manager(group, async_ops=True) as calls:
        for x in xs:
            dist.all_reduce(x, group=group)
    calls.wait()
    yield xs
    yield [it + 0 for it in functional.all_gather_into_tensor_coalesced([of(2), of(3)], group)]
    wholes = [of(2 * SIZE), of(SIZE)]
    yield [
        it + 0 for it in functional.reduce_scatter_tensor_coalesced(wholes, "sum", [0, 0], group)
    ]


def lists_small_and_large(group):
    for count in 0, 5, LARGE:
        for later in False, True:

            def call(function, *arguments, later=later):
                work = function(*arguments, group=group, async_op=later)
                return later and work.wait()

            call(dist.all_gather, rows := [torch.zeros(count) for _ in range(SIZE)], of(count))
            yield rows
            rows = [of(count, seed=it) for it in range(SIZE)]
            call(dist.all_gather, rows, rows[RANK])
            yield rows
            rows = [of(count, seed=it) for it in range(SIZE)]
            call(dist.reduce_scatter, out := torch.zeros(count), rows)
            yield out
            rows = [of(count, seed=it) for it in range(SIZE)]
            call(dist.reduce_scatter, rows[RANK], rows)
            yield rows[RANK]
            # The last rank has no use for the result.
            rows = [torch.zeros(count) for _ in range(SIZE)]
            call(dist.all_gather, rows[:1] * SIZE if RANK == SIZE - 1 else rows, of(count))
            yield rows[1:]


def uneven(group):
    for least in 0, LARGE:
        parts = [of(least + it, seed=it) for it in range(SIZE)]
        dist.reduce_scatter(out := torch.zeros(least + RANK), parts, group=group)
        yield out
    sent = [(RANK + 2 * it) % 3 for it in range(SIZE)]
    received = [(it + 2 * RANK) % 3 for it in range(SIZE)]
    dist.all_to_all_single(
        out := torch.zeros(sum(received), 2), of(sum(sent), 2), received, sent, group
    )
    yield out


def several_tensors_a_rank(group):
    group.allreduce(xs := [of(4), of(4, seed=1)]).wait()
    yield xs
    options = dist.BroadcastOptions()
    options.rootRank = 1
    options.rootTensor = 1
    group.broadcast(xs := [of(4), of(4, seed=1)], options).wait()
    yield xs
    outputs = [[torch.zeros(2) for _ in range(2 * SIZE)] for _ in range(2)]
    group.allgather(outputs, [of(2), of(2, seed=1)]).wait()
    yield outputs


def the_groups_own_methods(group):
    group.allreduce(x := of(3), ReduceOp.MAX).wait()
    yield x
    group.broadcast(x := of(3), 1).wait()
    yield x
    polled(work := group.allreduce([x]))
    yield work.result()
    polled(group.barrier())
    options = dist.AllreduceOptions()
    options.asyncOp = False
    group.allreduce([x], options).wait()
    yield x


def sparse(group):
    x = torch.sparse_coo_tensor([[RANK, 0, RANK]], of(3, 2), (SIZE + 1, 2))
    future = dist.all_reduce(x, group=group, async_op=True).get_future()
    yield future.wait()[0].to_dense()
    dist.all_reduce(x := torch.zeros(4, 2).to_sparse(), group=group)
    yield x.to_dense()


class Tagged(torch.Tensor):
    pass


def subclasses_and_lazy_views(group):
    for x in of(3).as_subclass(Tagged), torch.nn.Parameter(of(3)), of(3, dtype=torch.complex64):
        dist.all_reduce(x, group=group)
        yield x.detach().as_subclass(torch.Tensor)
    dist.all_reduce(x := functional.all_reduce(of(3), "sum", group), group=group)
    yield x + 0
    dist.all_gather(rows := [torch.zeros(3) for _ in range(SIZE)], torch._neg_view(of(3)), group)
    yield rows
    with torch.inference_mode():
        dist.all_gather(rows := [torch.zeros(3) for _ in range(SIZE)], of(3), group, True).wait()
    yield rows
    dist.broadcast(x := of(3, dtype=torch.int16).view(torch.float16), 0, group)
    yield x.view(torch.int16)


def transfers(group):
    receive = dist.irecv(out := torch.zeros(3, 3), PREVIOUS, group)
    dist.send(of(5), NEXT, group)
    receive.wait()
    yield out
    send = dist.isend(of(2), NEXT, group, tag=7)
    yield dist.recv(out := torch.zeros(2), None, group, tag=7), out
    send.wait()
    ops = [
        dist.P2POp(dist.isend, of(4), NEXT, group),
        dist.P2POp(dist.irecv, x := of(4), PREVIOUS, group),
    ]
    assert all(it.wait() for it in dist.batch_isend_irecv(ops))
    yield x
    if RANK < 2:
        objects = [{"from": RANK}]
        (dist.recv_object_list if RANK else dist.send_object_list)(objects, 1 - RANK, group)
        yield objects[0]["from"]


def many_at_once(group):
    xs = [of(3, seed=it) for it in range(200)]
    for work in reversed([dist.all_reduce(x, group=group, async_op=True) for x in xs]):
        work.wait()
    yield xs


def calls_that_all_get_wrong(group):
    """The group is still good afterwards."""
    for call in (
        lambda: dist.all_reduce(of(2), ReduceOp.BAND, group),
        lambda: dist.all_gather([torch.zeros(2)] * (SIZE + 1), of(2), group),
        lambda: dist.all_gather([torch.zeros(3)] * SIZE, of(2), group),
        lambda: dist.all_to_all_single(of(SIZE + 1), of(SIZE + 1), group=group),
        lambda: dist.broadcast(of(2), group=group, group_src=SIZE),
    ):
        try:
            call()
        except (RuntimeError, ValueError):
            dist.all_reduce(x := of(2), group=group)
            yield x


def from_another_thread(group):
    x = of(3)
    thread = threading.Thread(target=dist.all_reduce, args=(x, ReduceOp.SUM, group))
    thread.start()
    thread.join()
    yield x


def network():
    torch.manual_seed(0)
    layers = torch.nn.Linear(40, 40), torch.nn.BatchNorm1d(40), torch.nn.Linear(40, 4)
    return torch.nn.Sequential(*layers)


def trained(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(4):
        optimizer.zero_grad()
        (loss := model(of(6, 40, seed=step)).square().mean()).backward()
        optimizer.step()
    return loss.detach()


def communication_hooks(group):
    def ddp():
        return DistributedDataParallel(network(), process_group=group)

    for kind in dist.BuiltinCommHookType.ALLREDUCE, dist.BuiltinCommHookType.FP16_COMPRESS:
        (model := ddp())._register_builtin_comm_hook(kind)
        yield trained(model)

    def weighted(_, bucket):
        total = dist.all_reduce(bucket.buffer(), group=group, async_op=True).get_future()
        count = dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()
        return total.then(lambda it: it.value()[0] / count.wait()[0])

    (model := ddp()).register_comm_hook(None, weighted)
    yield trained(model)
    low_rank = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)
    for state, hook in (
        (group, default_hooks.fp16_compress_hook),
        (low_rank, powerSGD_hook.powerSGD_hook),
    ):
        (model := ddp()).register_comm_hook(state, hook)
        yield trained(model)


def compiled(group):
    model = DistributedDataParallel(network(), process_group=group)
    yield trained(torch.compile(model, backend="aot_eager"))

    def doubled_sum(x):
        dist.all_reduce(x := x * 2, group=group)
        return x + 1

    def with_a_break(x):
        dist.broadcast(x := x * 2, 1, group, async_op=True).wait()
        return x + 1

    yield torch.compile(doubled_sum, backend="aot_eager")(of(3))
    yield torch.compile(with_a_break, backend="eager")(of(3))


def sharded_and_saved(group):
    mesh = DeviceMesh.from_group(group, "cpu")
    by_rows = distribute_tensor(of(7, 5), mesh, [Shard(0)])
    yield by_rows.redistribute(mesh, [Shard(1)]).to_local() + 0
    yield (by_rows.T @ by_rows).redistribute(mesh, [Replicate()]).to_local() + 0
    yield trained(fully_shard(model := network(), mesh=mesh))
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own], 0, group)
        dcp.async_save(model.state_dict(), checkpoint_id=folder[0], process_group=group).result()
        state = fully_shard(network(), mesh=mesh).state_dict()
        dcp.load(state, checkpoint_id=folder[0], process_group=group)
        yield state["0.weight"].full_tensor()
        dist.barrier(group)


def profiled(group):
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(of(2, 3), group=group)
        dist.broadcast(of(4), 0, group, async_op=True).wait()
        receive = dist.irecv(of(5), PREVIOUS, group)
        dist.send(of(5), NEXT, group)
        receive.wait()
        dist.barrier(group)
    prefix = dist.get_backend(group) + ":"
    events = [it for it in profile.events() if it.name.startswith(prefix)]
    names = ["all_reduce", "broadcast", "recv", "send"]
    yield [it.input_shapes for name in names for it in events if it.name == prefix + name]
    yield len([it for it in events if it.name.removeprefix(prefix) in names])


def split_and_monitored(group):
    if not IS_NATIVE:
        return
    dist.monitored_barrier(group, timedelta(seconds=200))
    for name in "ab":
        # Gloo's parts would meet under the same keys if they had one name.
        ranks = [0, 1] if RANK < 2 else [RANK]
        part = group.split_group(ranks, group_name=f"{name} {ranks}")
        part.allreduce([x := of(3)]).wait()
        yield part.size(), x
        dist.barrier(group)


PROGRAMS = [
    every_op,
    coalesced,
    lists_small_and_large,
    uneven,
    several_tensors_a_rank,
    the_groups_own_methods,
    sparse,
    subclasses_and_lazy_views,
    transfers,
    many_at_once,
    calls_that_all_get_wrong,
    from_another_thread,
    communication_hooks,
    compiled,
    sharded_and_saved,
    profiled,
    split_and_monitored,
]


def results(program, group):
    return [tree_map_only(torch.Tensor, torch.clone, it) for it in program(group)]


assert "tensorlane" not in sys.modules
ours = dist.new_group(backend="tensorlane")
theirs = dist.new_group(backend="gloo")
assert (type(ours) is dist.ProcessGroup) == IS_NATIVE
for program in PROGRAMS:
    # Sums of float16 are rounded in another order.
    tolerance = {"rtol": 1e-3, "atol": 1e-5} if program is communication_hooks else {}
    torch.testing.assert_close(
        results(program, ours),
        results(program, theirs),
        msg=lambda why, name=program.__name__: f"{name}: {why}",
        **tolerance,
    )
dist.destroy_process_group()
os.write(1, b"finished\n")
