"""Traces and the debugger, as TensorFlow's own tools read them."""

import contextlib
import json
import os
import queue
import socket
import subprocess
import tempfile
import threading

import harness
from harness import PATIENCE, T0, T1, Remote, Server, can, case, np, on, raises, rand, same, tf
from tensorflow.core.debug import debug_service_pb2
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.client import timeline
from tensorflow.python.debug.lib import debug_data, debug_utils, grpc_debug_server

ALL_OPS = ["DebugIdentity", "DebugNanCount", "DebugNumericSummary"]


def model():
    """`near` is -log(x), by way of task 1."""
    x = on(T0, tf.placeholder, tf.float32, name="x")
    return x, on(T0, tf.negative, on(T1, tf.log, x, name="scope/far"), name="near")


def watching(url, ops="DebugIdentity", names="scope/far|near", **more):
    options = tf.RunOptions(**more)
    graph = tf.get_default_graph()
    debug_utils.watch_graph(options, graph, ops, url, node_name_regex_allowlist=names)
    return options


@case
def full_trace():
    x, near = model()
    options = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE, output_partition_graphs=True)
    with Remote() as s:
        s.run(near, {x: rand(5)}, options, metadata := tf.RunMetadata())
    devices = metadata.step_stats.dev_stats
    stats = {(d.device, n.node_name): n for d in devices for n in d.node_stats}
    far = stats[T1, "scope/far"]
    assert 0 < far.all_start_nanos + far.all_end_rel_nanos <= stats[T0, "near"].all_start_nanos
    same([dim.size for dim in far.output[0].tensor_description.shape.dim], [5])
    assert {"_Send", "_Recv"} <= {n.op for g in metadata.partition_graphs for n in g.node}
    crossed = (
        f"20 bytes of scope/far:0 from rank 1 to rank 0 by {os.environ['TENSORLANE_TRANSPORT']}"
    )
    assert sum(crossed in it.timeline_label for it in stats.values()) == 2
    drawn = json.loads(timeline.Timeline(metadata.step_stats).generate_chrome_trace_format())
    assert {"Log", "Neg", "_Recv"} <= {it["name"] for it in drawn["traceEvents"]}
    starts = {it["id"]: it["pid"] for it in drawn["traceEvents"] if it["ph"] == "s"}
    ends = [it for it in drawn["traceEvents"] if it["ph"] == "t"]
    same(sorted(it["name"] for it in ends if it["pid"] != starts[it["id"]]), ["scope/far", "x"])


@case
def tfdbg_file_dumps():
    x, near = model()
    with tempfile.TemporaryDirectory() as root, Remote() as s:
        s.run(near, {x: [1, -1, 0]}, watching(f"file://{root}", ALL_OPS))
        s.run(near, {x: [5]})
        dump = debug_data.DebugDumpDir(root)
        same([sorted(dump.devices()), dump.node_device("scope/far")], [[T0, T1], T1])
        logs = np.float32([0, np.nan, -np.inf])
        same(dump.get_tensors("scope/far", 0, "DebugIdentity"), [logs])
        same(dump.get_tensors("near", 0, "DebugNanCount"), [np.int64([1])])
        summary = np.float64([1, 3, 1, 0, 0, 1, 0, 1, 0, 0, 0, 0, 1, 1, 3])
        same(dump.get_tensors("near", 0, "DebugNumericSummary"), [summary])
        assert dump.find(debug_data.has_inf_or_nan)
        same(dump.core_metadata.output_names, ["near:0"])


def dumped(root):
    """What `tensorlane dumps` reads, by tensor and debug op."""
    listing = subprocess.check_output([harness.BINARY, "dumps", root, ".*", "--json"])
    found = {}
    for it in json.loads(listing):
        found.setdefault((it["node"], it["slot"], it["debug_op"]), []).append(it["values"])
    return found


@case
def dumps_match_tensorflows_own():
    def dump(session, devices, root):
        v = on(devices[1], tf.Variable, rand(2, 3), name="v", use_resource=False)
        x = on(devices[0], tf.placeholder, tf.int32, [], name="x")
        with tf.device(devices[1]):
            grow = lambda i, y: (i + 1, tf.multiply(y, v, name="power"))
            y = tf.while_loop(lambda i, _: i < x, grow, (0, tf.ones([2, 3])))[1]
        signs = on(devices[0], tf.sign, y, name="signs")
        session.run(v.initializer)
        options = watching(f"file://{root}", ALL_OPS, "v$|signs$|while/power$")
        session.run(signs, {x: 3}, options)
        return dumped(root)

    tf.disable_control_flow_v2()
    config = tf.ConfigProto(device_count={"CPU": 2})
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tempfile.TemporaryDirectory() as root:
        with tf.Graph().as_default(), tf.Session(config=config) as s:
            want = dump(s, ["/cpu:0", "/cpu:1"], f"{root}/theirs")
        with tf.Graph().as_default(), Remote(isolate_session_state=True) as s:
            got = dump(s, [T0, T1], f"{root}/ours")
        assert len(want) == 9 and len(want["while/power", 0, "DebugIdentity"]) == 3
        assert sorted(got) == sorted(want)
        for key, values in want.items():
            np.testing.assert_allclose(got[key], values, rtol=1e-6, err_msg=str(key))
        assert debug_data.DebugDumpDir(f"{root}/ours").size == 15


@case
def watches_on_every_node_and_in_callables():
    x, near = model()
    words = on(T1, tf.identity, on(T0, tf.constant, ["a", ""]), name="words")
    with tempfile.TemporaryDirectory() as root, Remote() as s:
        options = watching(f"file://{root}/all", names=None)
        s.run([near, words], {x: [1]}, options)
        same(debug_data.DebugDumpDir(f"{root}/all").get_tensors("x", 0, "DebugIdentity"), [[1]])
        same(dumped(f"{root}/all")["words", 0, "DebugIdentity"], [["a", ""]])

        options = watching(f"file://{root}/sick", "DebugNumericSummary(mute_if_healthy=true)")
        names = {"feed": [x.name], "fetch": [near.name]}
        step = s._make_callable_from_options(
            config_pb2.CallableOptions(run_options=options, **names)
        )
        for value in (2, -1, 3):
            step(np.float32([value]))
        same([len(it) for it in dumped(f"{root}/sick").values()], [1, 1])

        with raises(tf.errors.InvalidArgumentError, "cannot watch node 'words'"):
            s.run(words, options=watching(f"file://{root}/x", "DebugNumericSummary", "words"))
        with raises(tf.errors.InvalidArgumentError, "DebugAll"):
            s.run(near, {x: [1]}, watching(f"file://{root}/x", "DebugAll"))
        with raises(tf.errors.InvalidArgumentError, "neither file:// nor grpc://"):
            s.run(near, {x: [1]}, watching(root))


@case
def watches_on_calls_loops_and_fed_tensors():
    x = on(T0, tf.placeholder, tf.float32, [])
    one = on(T0, tf.constant, 1.0)

    def body(i, y):
        return on(T0, tf.add, i, one), on(T1, tf.add, y, one)

    pair = on(T1, tf.function(lambda t: (t + 1, t * 2)), fed := on(T0, tf.negative, x))
    total = on(T0, tf.while_loop, lambda i, _: i < 2, body, pair)[1]
    with tempfile.TemporaryDirectory() as root, Remote() as s:
        same(s.run(total, {fed: -1}, watching(f"file://{root}", names=None)), np.float32(0))
        dump = debug_data.DebugDumpDir(root)
        loop = next(op for op in tf.get_default_graph().get_operations() if "While" in op.type)
        for tensor, value in [(fed, -1), (pair[1], -2), (loop.outputs[3], 0)]:
            same(dump.get_tensors(tensor.op.name, tensor.value_index, "DebugIdentity"), [value])


@case
def dumps_are_confined_and_limited():
    x, near = model()
    with tempfile.TemporaryDirectory() as root:
        os.mkdir(f"{root}/inside")
        os.symlink(root, f"{root}/inside/link")
        limit = {"TENSORLANE_DUMP_LIMIT": "1MiB"}
        with Server("--files-under", f"{root}/inside", env=limit) as server, Remote(server) as s:
            for path in ("out", "inside/../out", "inside/link/out", "inside/new/../../out"):
                with raises(tf.errors.OpError, "dumping into"):
                    s.run(near, {x: [1]}, watching(f"file://{root}/{path}"))
            same(os.listdir(root), ["inside"])
            options = watching(f"file://{root}/inside/a/b")
            feed = {x: rand(100_000)}
            s.run(near, feed, options)
            with raises(tf.errors.ResourceExhaustedError, "TENSORLANE_DUMP_LIMIT"):
                s.run(near, feed, options)
            options.debug_options.reset_disk_byte_usage = True
            s.run(near, feed, options)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def debug_server(on_value):
    """TensorFlow's own. It gives `on_value` the name and the value of each tensor."""
    graphs = {}

    class Handler(grpc_debug_server.EventListenerBaseStreamHandler):
        def __init__(self):
            pass

        def on_core_metadata_event(self, event):
            assert json.loads(event.log_message.message)["output_names"]

        def on_graph_def(self, graph_def, device_name, wall_time):
            graphs[device_name.decode()] = graph_def

        def on_value_event(self, event):
            name = event.summary.value[0].node_name
            return on_value(name, debug_data.load_tensor_from_event(event))

    port = free_port()
    server = grpc_debug_server.EventListenerBaseServicer(port, Handler)
    server.run_server(blocking=False)
    server.url = f"grpc://localhost:{port}"
    server.graphs = graphs
    try:
        yield server
    finally:
        server.stop_server(0)


def is_isolated():
    return can("ISOLATED_NETWORK" in os.environ, "it opens a port to all; use scripts/isolated.sh")


@case
def tfdbg_grpc_server():
    if not is_isolated():
        return
    x, near = model()
    strings = np.array([b"%d" % i * 300_000 for i in range(20)], object)
    words = on(T1, tf.identity, on(T1, tf.constant, strings), name="words")
    got = {}
    feed = np.arange(1, 2_500_001, dtype=np.float32)
    with debug_server(got.__setitem__) as server, Remote() as s:
        result, _ = s.run([near, words], {x: feed}, watching(server.url, names="near|words"))
    assert result.nbytes > 2 * 4_096_000 and server.graphs[T1].ByteSize() > 4_096_000
    same(got, {"near:0:DebugIdentity": result, "words:0:DebugIdentity": strings})
    assert "near" in {node.name for node in server.graphs[T0].node}


@case
def gated_watches_and_breakpoints():
    if not is_isolated():
        return
    x, near = model()
    seen = queue.Queue()
    go = threading.Event()

    def on_value(name, _):
        seen.put(name.split(":")[0])
        if name.startswith("scope/far") and server.breakpoints:
            assert go.wait(PATIENCE)
            return debug_service_pb2.EventReply()
        return None

    def step(**more):
        s.run(near, {x: [1]}, watching(server.url, "DebugIdentity(gated_grpc=True)", **more))
        return [seen.get() for _ in range(seen.qsize())]

    with debug_server(on_value) as server, Remote() as s:
        assert step() == []
        same(
            sorted(it.node_name for it in server.gated_grpc_debug_watches()), ["near", "scope/far"]
        )
        server.request_watch("near", 0, "DebugIdentity")
        assert step() == step() == ["near"]
        server.request_unwatch("near", 0, "DebugIdentity")
        server.request_watch("scope/far", 0, "DebugIdentity", breakpoint=True)
        with raises(tf.errors.DeadlineExceededError):
            step(timeout_in_ms=2000)
        go.set()
        assert set(step()) == {"scope/far"}


@case
def a_failing_debug_server_is_an_error():
    if not is_isolated():
        return
    x, near = model()

    def refuse(*_):
        raise ValueError("no thanks")

    impatient = Server(env={"TENSORLANE_PEER_TIMEOUT": "5s"})
    with impatient, Remote(impatient) as s, socket.create_server(("127.0.0.1", 0)) as mute:
        with raises(tf.errors.AbortedError, "refused"):
            s.run(near, {x: [1]}, watching(f"grpc://127.0.0.1:{free_port()}"))
        with raises(tf.errors.InvalidArgumentError, "HOST:PORT"):
            s.run(near, {x: [1]}, watching("grpc://localhost"))
        with raises(tf.errors.DeadlineExceededError, "has not answered in 5s"):
            s.run(near, {x: rand(10**6)}, watching(f"grpc://127.0.0.1:{mute.getsockname()[1]}"))
        with debug_server(refuse) as server, raises(tf.errors.AbortedError, "no thanks"):
            s.run(near, {x: [1]}, watching(server.url))
        same(s.run(near, {x: [1]}), np.float32([0]))
