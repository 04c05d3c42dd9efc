"""Conditionals, loops and functions, in both of TensorFlow's forms, and their gradients."""

import numpy as np
from harness import T0, T1, Remote, case, fresh_key, on, raises, rand, same, tf, versus_local
from tensorflow.python.framework import function


def in_both_forms(fn):
    for form, choose in (("v1", tf.disable_control_flow_v2), ("v2", tf.enable_control_flow_v2)):

        def program(s, d0, d1, choose=choose):
            choose()
            return fn(s, d0, d1)

        program.__name__ = f"{fn.__name__}_{form}"
        versus_local(program)


@in_both_forms
def loop_gradient(s, d0, d1):
    n = tf.placeholder(tf.int32, [])
    x = tf.constant(rand(2, 3))
    w = on(d1, tf.constant, rand(3, 3))

    def body(i, h):
        return i + 1, on(d0, tf.tanh, on(d1, tf.matmul, h, w))

    h = on(d0, tf.while_loop, lambda i, _: i < n, body, [0, x])[1]
    outs = [h, tf.gradients(tf.reduce_sum(h * h), [x, w])]
    return [s.run(outs, {n: trips}) for trips in (0, 1, 40)]


@in_both_forms
def nested_gradient(s, d0, d1):
    n = tf.placeholder(tf.int32, [])
    x = tf.constant(rand(3))

    def inner(i, y):
        return tf.while_loop(
            lambda j, _: j < i, lambda j, z: (j + 1, on(d1, tf.sin, z) + x), [0, y]
        )[1]

    def body(i, y):
        return i + 1, tf.cond(i % 3 > 0, lambda: inner(i, y), lambda: on(d1, tf.multiply, y, x))

    y = on(d0, tf.while_loop, lambda i, _: i < n, body, [0, x])[1]
    outs = [y, tf.gradients(y, x)]
    return [s.run(outs, {n: trips}) for trips in (0, 1, 6)]


@in_both_forms
def maps_and_scans(s, d0, d1):
    x = tf.placeholder(tf.float32, [None, 3])
    w = tf.constant(rand(3))
    mapped = on(d0, tf.map_fn, lambda row: on(d1, tf.multiply, row, w), x)
    scanned = on(d1, tf.scan, lambda total, row: on(d0, tf.tanh, total + row), mapped, w)
    folded = tf.foldr(lambda total, row: total * 0.5 + row, scanned, w)
    outs = [mapped, scanned, folded, tf.gradients(folded, [x, w])]
    return [s.run(outs, {x: rand(rows, 3)}) for rows in (1, 7)], s.run(mapped, {x: rand(0, 3)})


@in_both_forms
def recurrent_training(s, d0, d1):
    x = tf.placeholder(tf.float32, [None, 4, 3])
    # In the old form, TensorFlow itself cannot have the gradient of another device's variable.
    with tf.device(d1 if tf.control_flow_v2_enabled() else d0):
        u = tf.Variable(rand(3, 5), use_resource=True)
        w = tf.Variable(rand(5, 5), use_resource=True)
    with tf.device(d0):
        steps = tf.TensorArray(tf.float32, tf.shape(x)[0]).unstack(x)

        def body(t, h, outs):
            h = tf.tanh(steps.read(t) @ u + h @ w)
            return t + 1, h, outs.write(t, h)

        start = [0, tf.zeros([4, 5]), tf.TensorArray(tf.float32, 0, dynamic_size=True)]
        outs = tf.while_loop(lambda t, *_: t < tf.shape(x)[0], body, start)[2].stack()
        loss = tf.reduce_mean(tf.square(outs - 0.3))
        train = tf.train.GradientDescentOptimizer(0.5).minimize(loss)
    s.run(tf.global_variables_initializer())
    for seed in range(5):
        s.run(train, {x: rand(6, 4, 3, seed=seed)})
    return s.run([loss, u, w], {x: rand(2, 4, 3)})


@in_both_forms
def tensor_arrays(s, d0, d1):
    x = tf.constant(rand(6, 2))
    parts = on(d1, tf.TensorArray, tf.float32, 3, infer_shape=False, clear_after_read=False)
    parts = parts.split(x, [1, 2, 3])
    rows = tf.TensorArray(tf.float32, 8, element_shape=[2], clear_after_read=False)
    rows = rows.scatter([7, 0, 2, 3, 5, 4], x)
    outs = [parts.concat(), parts.read(1), rows.gather([1, 7, 7]), rows.stack()]
    loss = tf.add_n([tf.reduce_sum(tf.square(it)) for it in outs])
    return s.run([outs, parts.size(), tf.gradients(loss, x)])


@in_both_forms
def effects_stay_in_their_branch(s, d0, d1):
    v = on(d1, tf.Variable, 0, use_resource=True)
    which = tf.placeholder(tf.int32, [])

    def adding(amount):
        def branch():
            with tf.control_dependencies([v.assign_add(amount)]):
                return tf.constant(amount)

        return branch

    chosen = on(d0, tf.switch_case, which, [adding(1), adding(10), adding(100)])
    either = on(d0, tf.cond, which > 0, adding(1000), adding(10000))
    s.run(v.initializer)
    return [(s.run(op, {which: i}), s.run(v)) for op in (chosen, either) for i in (0, 1, 2, -1, 9)]


@in_both_forms
def function_in_a_loop_that_never_runs(s, d0, d1):
    v = on(d1, tf.Variable, 0.0, use_resource=True)
    n = tf.placeholder(tf.int32, [])

    @tf.function
    def bump(i, amount):
        v.assign_add(amount)
        return i + 1

    amount = tf.constant(2.0)
    count = on(d0, tf.while_loop, lambda i: i < n, lambda i: bump(i, amount), [0])
    s.run(v.initializer)
    return [(s.run(count, {n: trips}), s.run(v)) for trips in (0, 3)]


@versus_local
def autograph(s, d0, d1):
    v = on(d1, tf.Variable, 1, use_resource=True)

    @tf.function
    def collatz(n):
        steps = tf.TensorArray(tf.int32, 0, dynamic_size=True)
        while tf.not_equal(n, 1):
            n = n // 2 if tf.equal(n % 2, 0) else 3 * n + 1
            steps = steps.write(steps.size(), n)
        while v < 100:  # Only the variable changes.
            v.assign(v * 3)
        for i in tf.range(5):
            if i == 3:
                break
            v.assign_add(i)
        return steps.stack(), v.read_value()

    n = tf.placeholder(tf.int32, [])
    outs = on(d0, collatz, n)
    s.run(v.initializer)
    return [s.run(outs, {n: start}) for start in (6, 27)]


@versus_local
def function_gradient(s, d0, d1):
    @tf.function
    def layer(x, w):
        return tf.nn.softmax(on(d1, tf.matmul, x, w)), tf.reduce_sum(w)

    @tf.custom_gradient
    def halved(x):
        return tf.identity(x), lambda slope: slope / 2

    x = tf.constant(rand(2, 3))
    w = tf.constant(rand(3, 4))
    y, total = on(d0, layer, halved(x), w)
    slopes = tf.gradients(tf.reduce_sum(y * y) + total, [x, w])
    return s.run(slopes), s.run(y + total, {y: rand(2, 4)}), s.run(tf.identity_n([x, total]))


@versus_local
def reference_variables_are_read_late(s, d0, d1):
    v = on(d1, tf.Variable, 1.0, use_resource=False)
    w = tf.Variable(v.initialized_value() * 2, use_resource=False)
    with tf.control_dependencies([v.assign_add(5.0)]):
        after = on(d1, tf.add, v, 0.0)
    # In one step, TensorFlow itself sometimes sends `v` before it is initialised.
    s.run(v.initializer)
    s.run(w.initializer)
    return s.run(w), s.run(after), s.run(tf.report_uninitialized_variables())


@versus_local
def seeded_numbers_go_on_from_plan_to_plan(s, d0, d1):
    tf.set_random_seed(3)
    x = on(d1, tf.random_uniform, [4], seed=5)
    return s.run(x), s.run(-x), s.run(x)


def fibonacci_graph():
    """Python cannot write a function that calls itself, so it calls a stand-in that is renamed."""
    with tf.Graph().as_default() as graph:
        stand_in = function.Defun(tf.int32, func_name="StandIn", out_names=["out"])(lambda n: n)

        @function.Defun(tf.int32, func_name="Fibonacci", out_names=["out"])
        def fibonacci(n):
            is_small = tf.logical_and(n >= 0, n < 2)
            return tf.cond(is_small, lambda: n, lambda: stand_in(n - 1) + stand_in(n - 2))

        tf.identity(on(T1, fibonacci, tf.placeholder(tf.int32, [], "n")), "out")
    renamed = graph.as_graph_def()
    for node in (node for it in renamed.library.function for node in it.node_def):
        node.op = node.op.replace("StandIn", "Fibonacci")
    return renamed


@case
def recursion():
    tf.disable_control_flow_v2()
    n, out = tf.import_graph_def(fibonacci_graph(), return_elements=["n:0", "out:0"])
    with Remote() as s:
        same(s.run(out, {n: 15}), 610)
        with raises(tf.errors.ResourceExhaustedError, "recursion"):
            s.run(out, {n: -1})
        same(s.run(out, {n: 3}), 2)


@case
def endless_loops_end_with_their_deadline():
    for device in (T0, T1):
        for other in (T0, T1):
            with tf.device(device):
                out = tf.while_loop(lambda x: x < 1, lambda x, d=other: on(d, tf.square, x), [0.5])
            with Remote() as s:
                with raises(tf.errors.DeadlineExceededError):
                    s.run(out, options=tf.RunOptions(timeout_in_ms=100))
                same(s.run(on(other, tf.constant, 1)), 1)


@case
def a_quick_device_does_not_bury_a_slow_one():
    """Task 0 needs nothing from task 1, and has more iterations than may be on offer at once."""
    tf.disable_control_flow_v2()

    def body(i, total):
        return on(T0, tf.add, i, 1), on(T1, tf.add, total, on(T1, tf.cast, i, tf.int64))

    start = [on(T0, tf.constant, 0), on(T1, tf.constant, 0, tf.int64)]
    total = tf.while_loop(lambda i, _: on(T0, tf.less, i, 70_000), body, start)[1]
    with Remote() as s:
        same(s.run(total), np.arange(70_000).sum())


@case
def a_dead_tensor_cannot_be_fetched():
    untaken, taken = on(T1, tf.raw_ops.Switch, data=1.0, pred=True)
    with Remote() as s:
        with raises(tf.errors.InvalidArgumentError, "not taken"):
            s.run(untaken)
        same(s.run(taken), 1)


@in_both_forms
def effects_behind_an_unchanged_loop_variable(s, d0, d1):
    total = on(d1, tf.Variable, 0, use_resource=True)

    def body(i, x):
        with tf.control_dependencies([total.assign_add(1)]):
            return i + 1, tf.identity(x)

    s.run(total.initializer)
    s.run(on(d0, tf.while_loop, lambda i, _: i < 5, body, [0, 1.0]))
    return s.run(total)


@case
def a_variable_keeps_its_dtype_from_session_to_session():
    name = f"v{fresh_key()}"
    with tf.Graph().as_default(), Remote() as s:
        s.run(on(T1, tf.Variable, True, name=name, use_resource=False).initializer)
    with Remote() as s, raises(tf.errors.InvalidArgumentError, "as bool"):
        s.run(on(T1, tf.Variable, 1.0, name=name, use_resource=False))
