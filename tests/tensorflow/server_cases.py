"""`tensorlane serve` itself: its flags, who gets in, and how it meets deaths and signals."""

import concurrent.futures
import multiprocessing
import os
import signal
import tempfile
import time
from pathlib import Path

import harness
from harness import (
    T0,
    T1,
    Remote,
    Server,
    can,
    case,
    eventually,
    fresh_key,
    np,
    on,
    raises,
    rand,
    same,
    slow_case,
    tf,
)
from protocol_cases import blocking_queue
from raw import Code, Raw, refused


def placement(s, fetches, feeds):
    """Runs a step, and gives each node's device."""
    metadata = tf.RunMetadata()
    s.run(fetches, feeds, tf.RunOptions(output_partition_graphs=True), metadata)
    return {node.name: node.device for graph in metadata.partition_graphs for node in graph.node}


@case
def parameter_servers():
    def device(job, task):
        return f"/job:{job}/replica:0/task:{task}/device:CPU:0"

    x = tf.placeholder(tf.float32, [8, 3])
    losses = []
    for task in range(2):
        setter = tf.train.replica_device_setter(2, worker_device=f"/job:worker/task:{task}")
        with tf.device(setter), tf.variable_scope("", reuse=tf.AUTO_REUSE):
            w, b = (tf.get_variable(n, initializer=rand(k, 1)) for n, k in (("w", 3), ("b", 1)))
            error = x @ w + b - (x @ [[1.0], [2.0], [3.0]] + 4)
            losses.append(tf.reduce_mean(tf.square(error), name=f"loss{task}"))
    train = [tf.train.GradientDescentOptimizer(0.3).minimize(loss) for loss in losses]
    with Server("--jobs", "ps=2,worker=2") as server, Remote(server) as s:
        devices = [device(job, task) for job in ("ps", "worker") for task in range(2)]
        same(sorted(it.name for it in s.list_devices()), devices)
        s.run(tf.global_variables_initializer())
        for step in range(200):
            s.run(train[step % 2], {x: rand(8, 3, seed=step)})
        same(s.run([w, b]), [np.float32([[1], [2], [3]]), np.float32([[4]])], tolerance=1e-3)
        placed = placement(s, losses, {x: rand(8, 3)})
        same([placed[name] for name in ("w", "b", "loss0", "loss1")], devices)


@case
def place_auto():
    x = tf.placeholder(tf.float32, [256, 256])
    towers = [tf.tanh(tf.tanh(x @ rand(256, 256, seed=i)) @ x) @ x for i in range(2)]
    for place, used in (("follow", 1), ("auto", 2)):
        with Server("--place", place) as server, Remote(server) as s:
            placed = placement(s, towers, {x: rand(256, 256)})
            same(len({placed[tower.op.name] for tower in towers}), used)


@case
def idle_sessions_are_closed():
    blocked, begun, queue = blocking_queue()
    fill = queue.enqueue(2)
    timeout = 2
    with Server("--idle-timeout", f"{timeout}s") as server:
        raw = Raw(server)
        busy = raw.open()
        step = raw.start("RunStep", {1: busy, 3: blocked.name})
        eventually(lambda: raw.fetch(busy, begun))
        idle = raw.open()

        def is_closed():
            time.sleep(timeout * 1.25)  # To ask is to use it.
            return raw.start("ListDevices", {1: idle}).code() != Code.OK

        eventually(is_closed)
        with refused(Code.ABORTED, "idle for 2s"):
            raw.run(idle, fill)
        raw.run(busy, fill)
        same(step.code(), Code.OK)


@case
def a_killed_clients_step_is_cancelled():
    fork = multiprocessing.get_context("fork")

    def prepare():
        with tf.container(f"killed{fresh_key()}"), tf.device(T1):
            names = ("queue", "begun")
            queue, begun = (tf.FIFOQueue(1, tf.int32, shapes=[[]], shared_name=n) for n in names)
            with tf.control_dependencies([begun.enqueue(0)]):
                blocked = on(T0, tf.negative, queue.dequeue())
        go = fork.Event()
        client = fork.Process(target=lambda: go.wait() and Remote().run(blocked), daemon=True)
        client.start()
        return go, client, queue, begun

    def takes_nothing(pause, go, client, queue, begun):
        with Remote() as s:
            go.set()
            s.run(begun.dequeue())
            client.kill()
            time.sleep(pause)
            s.run(queue.enqueue(1))
            return s.run(queue.size()) == 1

    # gRPC does not survive a fork, so the clients are made first.
    attempts = [(pause, *prepare()) for pause in (0.2, 1, 10)]
    assert any(takes_nothing(*attempt) for attempt in attempts)


@case
def a_killed_worker_is_named():
    blocked, begun, _ = blocking_queue()
    v = on("/task:2", tf.Variable, 5, use_resource=True)
    with Server("-n", "3") as server, concurrent.futures.ThreadPoolExecutor() as pool:
        with Remote(server) as s:
            s.run(v.initializer)
            step = pool.submit(s.run, blocked)
            raw = Raw(server)
            session = raw.open()
            handle = raw.call("MakeCallable", {1: session, 2: {2: begun.name}})[1]
            eventually(lambda: s.run(begun))
            os.kill(server.pid(1), signal.SIGKILL)
            for use in (step.result, lambda: s.run(begun)):
                with raises(tf.errors.UnavailableError, "rank 1"):
                    use()
            # As a gRPC status, UNAVAILABLE would be retried in silence.
            with refused(Code.ABORTED, "rank 1"):
                raw.call("RunCallable", {1: session, 2: handle})
            same(s.run(v + 1), 6)
        with Remote(server) as s:
            same(s.run(v), 5)
        eventually(lambda: "rank 1 has gone" in server.said())
        server.status = 1
    assert "rank 1 was killed by SIGKILL" in server.said(), server.said()


@case
def a_restarted_worker_is_taken_back_without_its_state():
    lost = on(T1, tf.Variable, 5, use_resource=True)
    kept = on("/task:2", tf.Variable, 7, use_resource=True)
    total = on(T1, tf.add, lost, kept)

    def is_taken_back():
        try:
            s.run(total)
        except tf.errors.UnavailableError as error:
            return "rank 1 has restarted" in error.message
        raise AssertionError("the step ran with a worker's state lost")

    with Server("-n", "3", "--restart", "1") as server, Remote(server) as s:
        s.run([lost.initializer, kept.initializer])
        same(s.run(total), 12)
        os.kill(server.pid(1), signal.SIGKILL)
        eventually(lambda: "starting it again" in server.said())
        eventually(is_taken_back)
        with raises(tf.errors.FailedPreconditionError, "uninitialized"):
            s.run(total)
        s.run(lost.initializer)
        same(s.run(total), 12)


@case
def signals_end_it_cleanly():
    blocked, begun, _ = blocking_queue()
    launch = [harness.BINARY, "launch", "-n", "2", "--"]
    for ending, under in ((signal.SIGINT, []), (signal.SIGTERM, []), (signal.SIGTERM, launch)):
        with Server(under=under) as server:
            raw = Raw(server)
            server.ending = ending
            session = raw.open()
            step = raw.start("RunStep", {1: session, 3: blocked.name})
            eventually(lambda raw=raw, session=session: raw.fetch(session, begun))
        assert step.code() in (Code.CANCELLED, Code.ABORTED), step.details()
        same(server.said(), "")


@case
def other_users_are_refused():
    stranger = 4321
    users = Path("/proc/self/uid_map").read_text().split()
    if not can(os.geteuid() == 0 and int(users[2]) > stranger, "it needs root, to change user"):
        return
    with Server() as private, Server("--allow-remote") as public:
        os.seteuid(stranger)
        try:
            with refused(Code.PERMISSION_DENIED, f"belongs to user {stranger}"):
                Raw(private).open()
            assert Raw(public).open()
        finally:
            os.seteuid(0)
        assert f"belongs to user {stranger}" in private.said(), private.said()
        assert Raw(private).open()


@case
def remote_clients_files_are_confined():
    if not can("ISOLATED_NETWORK" in os.environ, "it opens a port to all; use scripts/isolated.sh"):
        return
    path = tf.placeholder(tf.string, [])
    saves = [
        on(
            d,
            tf.raw_ops.SaveV2,
            prefix=path,
            tensor_names=["x"],
            shape_and_slices=[""],
            tensors=[3.0],
        )
        for d in (T0, T1)
    ]
    load = on(
        T1,
        tf.raw_ops.RestoreV2,
        prefix=path,
        tensor_names=["x"],
        shape_and_slices=[""],
        dtypes=[tf.float32],
    )
    with tempfile.TemporaryDirectory() as root:
        os.mkdir(f"{root}/inside")
        for flags in (["--files-under", f"{root}/inside"], []):
            with Server("--allow-remote", *flags, listen="0.0.0.0:0") as server:
                server.target = f"grpc://127.0.0.1:{server.port}"
                with Remote(server) as s:
                    forbidden = [f"{root}/model", f"{root}/inside/../model"]
                    if flags:
                        s.run(saves[1], {path: f"{root}/inside/model"})
                        same(s.run(load, {path: f"{root}/inside/model"}), [3])
                    else:
                        forbidden.append(f"{root}/inside/model")
                    for op in [*saves, load]:
                        for prefix in forbidden:
                            with raises(tf.errors.PermissionDeniedError):
                                s.run(op, {path: prefix})
        same(os.listdir(root), ["inside"])


def stays_flat(server, work):
    """Ten calls of `work`, after four that fill caches, may add 2 MiB to each rank."""

    def resident(rank):
        pages = Path(f"/proc/{server.pid(rank)}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")

    sizes = []
    for _ in range(14):
        work()
        sizes.append([resident(rank) >> 10 for rank in range(2)])
    assert max(np.subtract(sizes[-1], sizes[3])) < 2048, f"KiB by round and rank: {sizes}"


def small_model():
    x = tf.placeholder(tf.float32)
    v = on(T1, tf.Variable, rand(4096), use_resource=True)
    return x, v, on(T0, tf.reduce_sum, on(T1, v.assign, on(T0, tf.subtract, x, v)))


@slow_case
def memory_is_flat_over_100000_steps():
    (x, v, y) = small_model()
    value = rand(4096)
    with Server() as server, Remote(server) as s:
        s.run(v.initializer)
        stays_flat(server, lambda: [s.run(y, {x: value}) for _ in range(10_000)])


@slow_case
def memory_is_flat_over_1000_sessions():
    (x, v, y) = small_model()
    value = rand(4096)

    def sessions():
        for _ in range(100):
            with Remote(server, isolate_session_state=True) as s:
                s.run(v.initializer)
                s.run(y, {x: value})
                s.partial_run_setup([y], [x])

    with Server() as server:
        stays_flat(server, sessions)


@slow_case
def memory_is_flat_when_clients_vanish():
    x, v, y = small_model()

    def sessions():
        for _ in range(100):
            raw = Raw(server)
            session = raw.open()
            raw.run(session, v.initializer)
            raw.call("MakeCallable", {1: session, 2: {1: x.name, 2: y.name}})
            raw.call("PartialRunSetup", {1: session, 2: x.name, 3: y.name})
            raw.channel.close()
        time.sleep(3)

    with Server("--idle-timeout", "2s") as server:
        stays_flat(server, sessions)
