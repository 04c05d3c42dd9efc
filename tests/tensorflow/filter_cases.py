"""A session's device filters, beside TensorFlow's own servers."""

import contextlib
import socket

from harness import Server, case, raises, same, tf
from raw import Code, Raw, refused

PS = "/job:ps/replica:0/task:0"
WORKERS = [f"/job:worker/replica:0/task:{i}" for i in (0, 1)]


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def session_on(target, filters, soft=False):
    config = tf.ConfigProto(device_filters=filters, allow_soft_placement=soft)
    return tf.Session(target, config=config)


def task_of(device):
    return device.split("/device:")[0]


def visible_tasks(target, filters):
    with tf.Graph().as_default(), session_on(target, filters) as s:
        return sorted(task_of(device.name) for device in s.list_devices())


def placed(target, filters, device, soft=False):
    """The task of a node that asks for `device`, or None if it is refused."""
    with tf.Graph().as_default(), session_on(target, filters, soft) as s:
        x = tf.placeholder(tf.float32, [])
        with tf.device(device):
            y = tf.negative(x, name="y")
        metadata = tf.RunMetadata()
        try:
            s.run(y, {x: 1}, tf.RunOptions(output_partition_graphs=True), metadata)
        except tf.errors.InvalidArgumentError:
            return None
    nodes = [node for graph in metadata.partition_graphs for node in graph.node]
    return next(task_of(node.device) for node in nodes if node.name == "y")


@case
def filters_leave_the_devices_that_they_leave_on_tensorflows_servers():
    cluster = {"ps": [free_address()], "worker": [free_address(), free_address()]}
    tasks = [("ps", 0), ("worker", 0), ("worker", 1)]
    theirs = [tf.train.Server(cluster, job, task) for job, task in tasks]
    with Server("--jobs", "ps=1,worker=2") as ours:
        for filters in [
            ["/job:ps", "/job:worker/task:1"],
            ["/job:worker/task:1/device:CPU:0"],
            ["/job:nobody"],
            ["/device:GPU:0"],
        ]:
            asked = [("/job:worker", False), ("/job:ps", False), ("/task:1", False)]
            asked += [(WORKERS[0], False), (WORKERS[0], True)]
            got, want = (
                [visible_tasks(target, filters), *(placed(target, filters, *it) for it in asked)]
                for target in (ours.target, theirs[0].target)
            )
            assert got == want, f"{filters}: {got}, want {want}"

        # There a worker's client is connected to that worker.
        for worker, server in zip(WORKERS, theirs[1:], strict=True):
            for device in ["", "/cpu:0", "/task:0", "/job:ps"]:
                got, want = (
                    placed(it.target, ["/job:ps", worker], device) for it in (ours, server)
                )
                assert got == want, f"'{device}' for {worker}: {got}, want {want}"


@case
def clients_that_are_held_to_a_worker_each_share_no_metric():
    for flags, device in [
        (["--jobs", "ps=1,worker=2"], "/job:worker"),
        (["--jobs", "ps=1,worker=2"], ""),
        (["--jobs", "worker=2"], ""),
        (["--jobs", "worker=2", "--place", "auto"], "/job:worker"),
    ]:
        with Server(*flags) as server, contextlib.ExitStack() as sessions:
            means = []
            for worker in WORKERS:
                with tf.Graph().as_default(), tf.device(device):
                    mean, update = tf.metrics.mean(10.0 ** len(means))
                    s = sessions.enter_context(
                        contextlib.closing(session_on(server.target, ["/job:ps", worker]))
                    )
                    s.run(tf.local_variables_initializer())
                    s.run(update)
                    means.append((s, mean))
            same([s.run(mean) for s, mean in means], [1.0, 10.0])


@case
def what_filters_exclude_is_named_and_a_reset_heeds_them():
    with Server("--jobs", "ps=1,worker=2") as server:
        with tf.Graph().as_default(), tf.device(WORKERS[0]):
            with raises(tf.errors.InvalidArgumentError, "device_filters leave only"):
                session_on(server.target, [WORKERS[1]]).run(tf.constant(1))
            with raises(tf.errors.InvalidArgumentError, "device_filters: 'worker1'"):
                session_on(server.target, ["worker1"]).run(tf.constant(1))

        variables = []
        for task in [PS, *WORKERS]:
            with tf.device(task):
                variables.append(tf.Variable(1))
        tf.Session(server.target).run(tf.global_variables_initializer())
        Raw(server).call("Reset", {2: [WORKERS[1]]})
        kept = tf.Session(server.target).run([tf.is_variable_initialized(it) for it in variables])
        same(kept, [True, True, False])
        with refused(Code.INVALID_ARGUMENT, "device_filters"):
            Raw(server).call("Reset", {2: ["worker1"]})
