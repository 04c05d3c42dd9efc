"""Sessions, variables, training, control flow and collectives, as TensorFlow programs use them."""

import concurrent.futures
import tempfile
import time

from harness import (
    T0,
    T1,
    Remote,
    case,
    fresh_key,
    np,
    on,
    raises,
    rand,
    same,
    target,
    tf,
    versus_local,
)
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.ops import collective_ops


def echo(values):
    """Sends each value over task 1 and task 0, as a feed and as a Const; expects it back exactly."""
    with Remote() as s:
        feeds = [tf.placeholder(tf.as_dtype(v.dtype)) for v in values]
        outs = [
            on(T0, tf.identity, on(T1, tf.identity, x))
            for x in feeds + [tf.constant(v) for v in values]
        ]
        same(s.run(outs, dict(zip(feeds, values, strict=True))), [v[()] for v in values] * 2)


# Sessions, feeds and fetches.


@case
def list_devices():
    with Remote() as s:
        devices = {d.name: d for d in s.list_devices()}
    same([devices[t].device_type for t in (T0, T1)], ["CPU", "CPU"])
    assert 0 != devices[T0].incarnation != devices[T1].incarnation != 0


@case
def dtypes():
    names = "int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool "
    names += "half bfloat16 float32 float64 complex64 complex128"
    types = [tf.as_dtype(n).as_numpy_dtype for n in names.split()]
    values = [np.array([[0, 1, -2], [3, 100, -128]]).astype(t) for t in types]
    values += [np.array(-3).astype(t) for t in types]  # Scalar Consts use the typed *_val fields.
    values += [np.array([np.nan, np.inf, -0.0], np.float32), np.array([1 + 2j], np.complex64)]
    echo(values + [np.array([b"", b"a\0b", b"\xff" * 300], object), np.array([b"x"], object)])


@case
def scalars_and_empty():
    echo(
        [
            np.array(2.5),
            np.array(b"", object),
            np.zeros(0, np.int32),
            np.zeros((3, 0, 2)),
            np.zeros(0, object),
        ]
    )
    with Remote() as s:  # A Const's last value repeats to fill its shape.
        padded = [
            tf.constant([1, 2], shape=[5]),
            tf.constant(7.0, shape=[2, 2]),
            tf.constant("a", shape=[2]),
        ]
        want = [
            np.int32([1, 2, 2, 2, 2]),
            np.full((2, 2), 7, np.float32),
            np.array([b"a"] * 2, object),
        ]
        same(s.run(padded), want)


@case
def large_messages():
    echo([rand(8 << 20)])  # 32 MiB: over gRPC's default limit in the graph, the feed and the fetch.


@versus_local
def cross_task_edges(s, d0, d1):
    x = tf.placeholder(tf.float32, [4, 4])
    a = on(d0, tf.matmul, x, rand(4, 4))
    top, bottom = on(d1, tf.split, a, 2)
    out = on(d0, tf.add_n, [top, bottom, top])
    return s.run([out, a, x, out], {x: rand(4, 4, seed=1)}), s.run(
        [out, top], {a: rand(4, 4), bottom: rand(2, 4)}
    )


@versus_local
def control_dependencies(s, d0, d1):
    v = on(d1, tf.Variable, 0, use_resource=True)
    step = v.initializer
    for digit in range(1, 6):
        with tf.control_dependencies([step]):
            gate = on(d0, tf.no_op)
        with tf.control_dependencies([gate]), tf.device(d1):
            step = v.assign(v.read_value() * 10 + digit, read_value=False)
    s.run(step)
    return s.run(v)


@versus_local
def extend_session(s, d0, d1):
    x = tf.constant(1.0)
    results = []
    for i in range(4):  # Each round adds nodes and a function.
        x = on((d0, d1)[i % 2], tf.function(lambda t, i=i: t * 2 + i), x)
        results.append(s.run(x))
    return results


@versus_local
def make_callable(s, d0, d1):
    x = tf.placeholder(tf.float32)
    y = on(d1, tf.square, x)
    z = on(d0, tf.negative, y)
    # Only this form, which Keras used in graph mode, reaches MakeCallable and RunCallable.
    fast = s._make_callable_from_options(
        config_pb2.CallableOptions(feed=[x.name], fetch=[z.name, y.name])
    )
    return s.make_callable(z, [x])(3.0), [fast(rand(n)) for n in (1, 5)]


@versus_local
def partial_run(s, d0, d1):
    a, b, c = (on(d, tf.placeholder, tf.float32, []) for d in (d0, d1, d0))
    total = on(d1, tf.add, a, b)
    product = on(d0, tf.multiply, total, c)
    first, second, third = (s.partial_run_setup([total, product], [a, b, c]) for _ in range(3))
    results = [
        s.partial_run(first, total, {a: 1, b: 2}),
        s.partial_run(second, total, {a: 5, b: 6}),
    ]
    results += [
        s.partial_run(second, product, {c: 2}),
        s.partial_run(first, product, {c: results[0]}),
    ]
    with raises(tf.errors.InvalidArgumentError):  # Finished.
        s.partial_run(first, product, {c: 1})
    with raises(tf.errors.InvalidArgumentError):  # Needs a feed not given yet.
        s.partial_run(third, product, {a: 1, b: 2})
    return results


@case
def concurrent_steps():
    with Remote(isolate_session_state=True) as s, concurrent.futures.ThreadPoolExecutor(8) as pool:
        x = tf.placeholder(tf.int32)
        count = on(T1, tf.Variable, 0, use_resource=True)
        step = [on(T0, tf.negative, on(T1, tf.square, x)), count.assign_add(1, read_value=False)]
        s.run(count.initializer)
        same(
            list(pool.map(lambda i: s.run(step, {x: i})[0], range(200))),
            [-i * i for i in range(200)],
        )
        same(s.run(count), 200)


# Variables and training.


@versus_local
def variables(s, d0, d1):
    results = []
    for use_resource in (False, True):
        v = on(d1, tf.Variable, rand(3), use_resource=use_resource)
        with raises(tf.errors.FailedPreconditionError):
            s.run(v)
        ready = tf.is_variable_initialized(v)
        delta = on(d0, tf.negative, rand(3, seed=1))
        steps = [
            ready,
            v.initializer,
            ready,
            v.assign_add(delta),
            v.assign_sub(delta * 3),
            v.assign(delta),
            v,
        ]
        results += [s.run(step) for step in steps]
    return results


@case
def persistence_and_reset():
    kept = f"kept{fresh_key()}"
    dropped = f"dropped{fresh_key()}"
    groups = {}
    for container in (kept, dropped):
        with tf.container(container), tf.device(T1):
            groups[container] = [tf.Variable(7, use_resource=r) for r in (False, True)]
    ready = [tf.is_variable_initialized(v) for v in groups[kept] + groups[dropped]]
    with Remote() as s:
        s.run(tf.global_variables_initializer())
    with Remote(isolate_session_state=True) as s:
        same(s.run(ready), [False] * 4)
    s = Remote()
    same(s.run(groups), {kept: [7, 7], dropped: [7, 7]})
    tf.Session.reset(target(), [dropped])
    for use in (lambda: s.run(ready), s.close):
        with raises(tf.errors.AbortedError):  # Reset closes every session.
            use()
    with Remote() as s:
        same(s.run(ready), [True, True, False, False])


def train_mlp(s, d0, d1, optimizer):
    results = []
    for use_resource in (False, True):
        with tf.device(d1):
            params = [
                tf.Variable(rand(*dims), use_resource=use_resource)
                for dims in ((8, 16), (16,), (16, 3), (3,))
            ]
        with tf.device(d0):
            x = tf.placeholder(tf.float32, [None, 8])
            y = tf.placeholder(tf.int32, [None])
            logits = tf.nn.relu_layer(x, *params[:2]) @ params[2] + params[3]
            loss = tf.reduce_mean(
                tf.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=logits)
            )
            gradients = tf.tuple(
                tf.gradients(loss, params)
            )  # Ungated, ref updates race with backprop.
            train = optimizer.apply_gradients(zip(gradients, params, strict=True))
        s.run(tf.global_variables_initializer())
        feed = {x: rand(32, 8), y: np.arange(32) % 3}
        before = s.run(loss, feed)
        for _ in range(20):
            s.run(train, feed)
        assert s.run(loss, feed) < before
        results.append(s.run([loss, params], feed))
    return results


@versus_local
def train_sgd(s, d0, d1):
    return train_mlp(s, d0, d1, tf.train.GradientDescentOptimizer(0.1))


@versus_local
def train_momentum(s, d0, d1):
    return train_mlp(s, d0, d1, tf.train.MomentumOptimizer(0.05, 0.9))


@versus_local
def train_adam(s, d0, d1):
    return train_mlp(s, d0, d1, tf.train.AdamOptimizer(0.01))


@versus_local
def embedding(s, d0, d1):
    results = []
    for use_resource in (False, True):
        shards = [
            on(d, tf.Variable, rand(10, 4, seed=i), use_resource=use_resource)
            for i, d in enumerate((d0, d1))
        ]
        with tf.device(d0):
            ids = tf.placeholder(tf.int32, [None])
            loss = tf.reduce_sum(tf.square(tf.nn.embedding_lookup(shards, ids)))
            train = tf.train.GradientDescentOptimizer(0.1).minimize(loss, var_list=shards)
        s.run(tf.variables_initializer(shards))
        for batch in ([1, 1, 4, 19], [2, 6], [7, 1, 0]):
            s.run(train, {ids: batch})
        results.append(s.run(shards))
    return results


@case
def saver():
    values = [rand(3, 4), np.int64([1, 2])]
    params = [
        on(T0, tf.Variable, values[0], name="a", use_resource=False),
        on(T1, tf.Variable, values[1], name="b"),
    ]
    for sharded in (False, True):
        checkpoints = tf.train.Saver(params, sharded=sharded)
        with tempfile.TemporaryDirectory() as folder:
            with Remote(isolate_session_state=True) as s:
                s.run(tf.variables_initializer(params))
                path = checkpoints.save(s, folder + "/model", write_meta_graph=False)
            same([tf.train.load_variable(path, name) for name in "ab"], values)
            with Remote(isolate_session_state=True) as s:
                checkpoints.restore(s, path)
                same(s.run(params), values)


# Models.


@versus_local
def transformer_block(s, d0, d1):
    def norm(t):
        mean, variance = tf.nn.moments(t, [-1], keepdims=True)
        return (t - mean) * tf.rsqrt(variance + 1e-5)

    tokens = tf.placeholder(tf.int32, [2, 6])
    with tf.device(d0):
        x = tf.gather(rand(20, 16), tokens)
        q, k, v = (
            tf.transpose(tf.reshape(x @ rand(16, 16, seed=i), [2, 6, 4, 4]), [0, 2, 1, 3])
            for i in range(3)
        )
        causal = tf.range(6)[:, None] >= tf.range(6)
        weights = tf.nn.softmax(tf.where_v2(causal, tf.matmul(q, k, transpose_b=True) / 2, -1e9))
        x = norm(x + tf.reshape(tf.transpose(weights @ v, [0, 2, 1, 3]), [2, 6, 16]))
    with tf.device(d1):
        hidden = x @ rand(16, 32)
        x = norm(x + (hidden * 0.5 * (1 + tf.erf(hidden / 2**0.5))) @ rand(32, 16))
    return s.run(x, {tokens: np.arange(12).reshape(2, 6)})


@versus_local
def convnet(s, d0, d1):
    image = tf.placeholder(tf.float32, [None, 12, 12, 3])
    with tf.device(d0):
        x = tf.nn.bias_add(tf.nn.conv2d(image, rand(3, 3, 3, 8), 1, "SAME"), rand(8))
        x = tf.nn.fused_batch_norm(
            x, rand(8), rand(8, seed=1), rand(8, seed=2), rand(8) ** 2 + 1, is_training=False
        )[0]
        x = tf.nn.max_pool2d(tf.nn.relu(x), 2, 2, "VALID")
    with tf.device(d1):
        x = tf.nn.relu6(tf.nn.depthwise_conv2d(x, rand(3, 3, 8, 1), [1, 2, 2, 1], "SAME"))
        logits = tf.squeeze(tf.nn.avg_pool2d(x, 3, 1, "VALID"), [1, 2]) @ rand(8, 5)
    return s.run([tf.nn.softmax(logits), tf.argmax(logits, 1)], {image: rand(2, 12, 12, 3)})


# Control flow and functions.


def cond(s, d0, d1):
    p = on(d0, tf.placeholder, tf.bool, [])
    x = on(d0, tf.placeholder, tf.float32, [])
    y = on(
        d0,
        tf.cond,
        p,
        lambda: on(d1, tf.square, x),
        lambda: on(d0, tf.negative, on(d1, tf.add, x, 1.0)),
    )
    outs = [y, tf.gradients(y, x)]
    return [s.run(outs, {p: branch, x: 3}) for branch in (True, False)]


def loop(s, d0, d1):
    n = tf.placeholder(tf.int32, [])

    def inner(x):
        return tf.while_loop(
            lambda j, _: j < 2, lambda j, y: (j + 1, on(d1, tf.multiply, y, 0.9)), [0, x]
        )[1]

    def body(i, x):
        return i + 1, tf.cond(tf.equal(i % 2, 0), lambda: on(d1, tf.add, x, 1.0), lambda: inner(x))

    out = on(d0, tf.while_loop, lambda i, _: i < n, body, [0, rand(3)])
    return [s.run(out, {n: trips}) for trips in (0, 1, 25)]


@versus_local
def cond_v1(s, d0, d1):
    tf.disable_control_flow_v2()
    return cond(s, d0, d1)


@versus_local
def cond_v2(s, d0, d1):
    tf.enable_control_flow_v2()
    return cond(s, d0, d1)


@versus_local
def while_v1(s, d0, d1):
    tf.disable_control_flow_v2()
    return loop(s, d0, d1)


@versus_local
def while_v2(s, d0, d1):
    tf.enable_control_flow_v2()
    return loop(s, d0, d1)


@versus_local
def multi_device_function(s, d0, d1):
    v0, v1 = (
        on(d, tf.Variable, rand(3, seed=i), use_resource=True) for i, d in enumerate((d0, d1))
    )

    @tf.function
    def step(x):
        on(d1, v1.assign_add, x)  # Not an input of the result: kept by control_ret only.
        return on(d0, tf.multiply, v0, on(d1, tf.function(lambda t: tf.square(t)), x))

    x = tf.placeholder(tf.float32, [3])
    y = on(d0, step, x)
    s.run(tf.global_variables_initializer())
    return [s.run(y, {x: rand(3, seed=i)}) for i in range(3)], s.run(v1)


@versus_local
def remote_function(s, d0, d1):
    def halves(m, scale):
        return tf.unstack(tf.sigmoid(m @ m) * scale)

    m = tf.placeholder(tf.float32, [2, 2])
    target = tf.placeholder(tf.string, [])
    f = tf.function(halves).get_concrete_function(m, tf.TensorSpec([], tf.float32))
    calls = [
        on(d0, tf.raw_ops.RemoteCall, target=where, args=[m, 3.0], Tout=[tf.float32] * 2, f=f)
        for where in (d1, target)
    ]
    f.add_to_graph()
    return [s.run(calls, {m: rand(2, 2, seed=i), target: d}) for i, d in enumerate((d0, d1))]


# Collectives.


def collectives(reduce, gather, send, recv):
    def member(device, x, first):
        with tf.device(device):
            x = tf.identity(x)
            shared = send(x, 2, group, key) if first else recv(x, 2, group, key)
            return [
                shared,
                reduce(x, 2, group, key + 1, "Add", "Id"),
                reduce(x, 2, group, key + 2, "Add", "Div"),
                reduce(x, 2, group, key + 3, "Max", "Id"),
                gather(x, 2, group, key + 4),
            ]

    group = fresh_key()
    key = fresh_key()
    x0 = tf.placeholder(tf.float32, [1001])
    x1 = tf.placeholder(tf.float32, [1001])
    outs = [member(T0, x0, False), member(T1, x1, True)]
    with Remote(experimental={"collective_group_leader": "/job:worker/replica:0/task:0"}) as s:
        for i in range(3):
            a = rand(1001, seed=i)
            b = rand(1001, seed=i + 10)
            want = [b, a + b, (a + b) / 2, np.maximum(a, b), np.concatenate([a, b])]
            same(s.run(outs, {x0: a, x1: b}), [want, want], tolerance=1e-6)


@case
def collectives_v1():
    collectives(
        collective_ops.all_reduce,
        collective_ops.all_gather,
        lambda x, *keys: collective_ops.broadcast_send(x, x.shape, x.dtype, *keys),
        lambda x, *keys: collective_ops.broadcast_recv(x.shape, x.dtype, *keys),
    )


@case
def collectives_v2():
    collectives(
        collective_ops.all_reduce_v2,
        collective_ops.all_gather_v2,
        collective_ops.broadcast_send_v2,
        lambda x, *keys: collective_ops.broadcast_recv_v2(tf.shape(x), x.dtype, *keys),
    )


# Placement, errors and diagnostics.


def traced(s, fetches, feed):
    metadata = tf.RunMetadata()
    options = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE, output_partition_graphs=True)
    return s.run(fetches, feed, options, metadata), metadata


@case
def placement():
    x = tf.placeholder(tf.float32)
    soft = on("/job:worker/task:1/gpu:0", tf.square, x, name="soft")
    with tf.colocate_with(soft):
        follower = tf.tanh(x, name="follower")
    partial = on("/task:1", tf.exp, x, name="partial")
    free = tf.add_n([soft, follower, partial], name="free")
    with Remote(allow_soft_placement=True) as s:
        value, metadata = traced(s, [free, soft, follower, partial], {x: 0.0})
    same(value, [1, 0, 0, 1])
    device = {n.name: n.device for g in metadata.partition_graphs for n in g.node}
    same([device[n] for n in ("soft", "follower", "partial", "free")], [T1, T1, T1, T0])


@case
def timeouts():
    queue = on(T1, tf.FIFOQueue, 1, tf.float32, shapes=[[]])
    blocked = on(T0, tf.negative, on(T1, queue.dequeue))
    fill = queue.enqueue(2.0)
    for config, options in (
        ({}, tf.RunOptions(timeout_in_ms=500)),
        ({"operation_timeout_in_ms": 500}, None),
    ):
        with Remote(isolate_session_state=True, **config) as s:
            with raises(tf.errors.DeadlineExceededError):
                s.run(blocked, options=options)
            time.sleep(0.5)
            s.run(fill)  # The timed-out dequeue was cancelled, so it cannot take this element.
            same(s.run(blocked), -2)


@case
def errors():
    x = tf.placeholder(tf.float32, name="input")
    out = on(T0, tf.negative, on(T1, tf.matmul, x, x, name="product"))
    with Remote() as s:
        with raises(tf.errors.InvalidArgumentError, "input"):  # Missing feed.
            s.run(out)
        with raises(
            tf.errors.InvalidArgumentError, "{{node product}}"
        ):  # Wrong shape, on the far task.
            s.run(out, {x: rand(2, 3)})
        same(s.run(out, {x: [[2]]}), np.float32([[-4]]))
    for device in ("/job:worker/task:7", "/job:nobody", "/job:worker/task:1/gpu:0"):
        with tf.Graph().as_default(), Remote() as s, raises(tf.errors.InvalidArgumentError, "lost"):
            s.run(on(device, tf.constant, 1.0, name="lost"))
