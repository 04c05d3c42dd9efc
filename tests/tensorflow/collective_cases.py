"""Collective ops beyond the plain case: in any order, in loops, across steps, and mismatched."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from harness import T0, T1, Remote, Server, case, fresh_key, on, raises, rand, same, tf, times_out
from raw import Code, Raw, refused
from tensorflow.python.ops import collective_ops as ops

DEVICES = (T0, T1)


@case
def instances_match_in_any_order():
    group = fresh_key()
    outs = []
    keys = list(range(1, 41))
    for value, (device, order) in enumerate(zip(DEVICES, (keys, keys[::-1]), strict=True), 1):
        with tf.device(device):
            sums = {key: ops.all_reduce(tf.fill([3], key * value), 2, group, key) for key in order}
            outs.append([sums[key] for key in keys])
    with Remote() as s:
        same(s.run(outs), [[np.full(3, 3 * key, np.int32) for key in keys]] * 2)


@case
def every_reduction_and_dtype():
    group = fresh_key()
    outs = []
    want = []
    merges = {"Add": np.add, "Mul": np.multiply, "Min": np.minimum, "Max": np.maximum}
    for dtype in (np.float16, np.float32, np.float64, np.int32, np.int64):
        a, b = np.array([[3, -7, 0], [4, 2, 9]], dtype)
        for name, merge in merges.items():
            for final, result in (("Id", merge(a, b)), ("Div", (merge(a, b) / 2).astype(dtype))):
                keys = (2, group, len(want))
                for device, x in zip(DEVICES, (a, b), strict=True):
                    outs.append(on(device, ops.all_reduce_v2, x, *keys, name, final))
                want += [result] * 2
    with Remote() as s:
        same(s.run(outs), want)


@case
def collectives_in_loops():
    group = fresh_key()

    def member(start):
        def body(i, x):
            return i + 1, ops.all_reduce(x + tf.cast(i, tf.float32), 2, group, 1, "Add", "Div")

        return tf.while_loop(lambda i, _: i < 20, body, [0, tf.constant(start)])[1]

    outs = [on(T0, member, [0.0]), on(T1, member, [2.0])]
    with Remote() as s:
        same(s.run(outs), [np.float32([191])] * 2)


@case
def members_in_sessions_of_their_own():
    group = fresh_key()
    key = tf.placeholder(tf.int32, [])
    values = [rand(300_000, seed=seed) for seed in (0, 1)]
    outs = [
        on(d, ops.all_gather_v2, x, 2, group, key) for d, x in zip(DEVICES, values, strict=True)
    ]
    with Remote() as one, Remote() as other, ThreadPoolExecutor() as pool:
        times_out(other, outs[1], {key: 1})
        for instance in (1, 2, 2):
            first = pool.submit(one.run, outs[0], {key: instance})
            same(
                [other.run(outs[1], {key: instance}), first.result()], [np.concatenate(values)] * 2
            )


@case
def mismatches_show_both_calls_and_spoil_no_later_step():
    group = fresh_key()
    xs = [tf.placeholder(tf.float32) for _ in DEVICES]

    def on_both(first, second):
        return [on(T0, first, tf.identity(xs[0])), on(T1, second, tf.identity(xs[1]))]

    def reduce(merge, final="Id"):
        return lambda x: ops.all_reduce_v2(x, 2, group, 1, merge, final)

    def send(x):
        return ops.broadcast_send_v2(x, 2, group, 1)

    def receive(x):
        return ops.broadcast_recv_v2(tf.shape(x), tf.float32, 2, group, 1)

    sums = on_both(reduce("Add"), reduce("Add"))
    even = {xs[0]: [1, 2], xs[1]: [3, 4]}
    with Remote() as s:
        for outs, feeds, causes in (
            (sums, {xs[0]: [1, 2], xs[1]: [3]}, ["(sum, 2 of float32)", "(sum, 1 of float32)"]),
            (on_both(reduce("Add"), reduce("Max")), even, ["(sum, ", "(max, "]),
            (sums, {xs[0]: [[1, 2]], xs[1]: [[3], [4]]}, ["another shape"]),
            (on_both(reduce("Max"), reduce("Max", "Div")), even, ["final_op"]),
            (on_both(reduce("Add"), send), even, ["all_reduce(", "broadcast("]),
            (on_both(send, send), even, ["one source"]),
            (on_both(receive, receive), even, ["no member"]),
        ):
            for cause in causes:
                with raises(tf.errors.InvalidArgumentError, cause):
                    s.run(outs, feeds)
            same(s.run(sums, even), [np.float32([4, 6])] * 2)


@case
def a_deadline_names_who_did_not_come():
    group = fresh_key()
    late = on(T1, lambda: tf.FIFOQueue(1, tf.float32, shapes=[[1]]).dequeue())
    outs = [
        on(T0, ops.all_reduce, [1.0], 2, group, 1, timeout=0.2),
        on(T1, ops.all_reduce, late, 2, group, 1),
    ]
    with Remote() as s, raises(tf.errors.DeadlineExceededError, "waiting for rank 1"):
        s.run(outs)
    outs[0] = on(T0, ops.all_reduce, [1.0], 2, group, 1)
    raw = Raw()
    # TensorFlow's client would race the server with a timer of its own.
    options = tf.RunOptions(timeout_in_ms=500)
    with refused(Code.DEADLINE_EXCEEDED, "waiting for rank 1"):
        raw.call("RunStep", {1: raw.open(), 3: [it.name for it in outs], 5: options})


@case
def a_reset_mends_a_poisoned_group():
    outs = [on(device, ops.all_reduce, [1.0], 2, 1, 1) for device in DEVICES]
    impatient = on(T0, ops.all_reduce, [1.0], 2, 1, 1, timeout=0.5)

    def run_both(one, other):
        first = pool.submit(one.run, outs[0])
        same([other.run(outs[1]), first.result()], [np.float32([2])] * 2)

    with Server() as server, ThreadPoolExecutor() as pool:
        with Remote(server) as one, Remote(server) as other:
            run_both(one, other)
            with raises(tf.errors.DeadlineExceededError, "waiting for rank 1"):
                one.run(impatient)
            with raises(tf.errors.DeadlineExceededError, "poisoned until the server is reset"):
                other.run(outs[1])
        tf.Session.reset(server.target)
        with Remote(server) as one, Remote(server) as other:
            run_both(one, other)


@case
def subgroups_are_ordered_by_device_name():
    devices = ["/job:worker/task:0", "/job:worker/task:1", "/job:chief"]
    everyone = [on(d, ops.all_gather, tf.constant([i]), 3, 1, 1) for i, d in enumerate(devices)]
    pair = [on(d, ops.all_gather, tf.constant([i]), 2, 2, 2) for i, d in enumerate(devices[1:])]
    with Server("--jobs", "worker=2,chief=1") as server, Remote(server) as s:
        same(s.run([everyone, pair]), [[np.int32([2, 0, 1])] * 3, [np.int32([1, 0])] * 2])
