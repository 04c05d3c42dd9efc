"""Wrong, repeated and abandoned requests. Each fails alone, and the server lives on."""

import contextlib
import random
import socket
import time

import grpc
from google.protobuf import text_format
from harness import (
    T0,
    T1,
    Remote,
    Server,
    case,
    eventually,
    np,
    on,
    raises,
    same,
    slow_case,
    tf,
)
from raw import Code, Raw, decode, encode, refused

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
METHODS = [
    "CreateSession",
    "ExtendSession",
    "RunStep",
    "PartialRunSetup",
    "CloseSession",
    "ListDevices",
    "Reset",
    "MakeCallable",
    "RunCallable",
    "ReleaseCallable",
]


@contextlib.contextmanager
def surviving():
    """Gives a client and its session, whose variable must outlive the block."""
    v = on(T1, tf.Variable, 7, use_resource=True)
    value = v.read_value()
    raw = Raw()
    session = raw.open()
    raw.run(session, v.initializer)
    yield raw, session
    same(raw.fetch(session, value), 7)
    raw.call("CloseSession", {1: session})


def blocking_queue():
    """Gives a step that blocks, the count of those that have begun, and their queue."""
    with tf.device(T1):
        queue, begun = (tf.FIFOQueue(1000, tf.int32, shapes=[[]]) for _ in range(2))
        with tf.control_dependencies([begun.enqueue(0)]):
            blocked = queue.dequeue()
        return on(T0, tf.negative, blocked), begun.size(), queue


@case
def malformed_messages():
    nested = {}
    for _ in range(50):
        nested = {10: {2: {1: "f", 2: nested}}}
    with surviving() as (raw, session):
        for method in METHODS:
            for garbage in (
                b"\xff" * 20,
                b"\x0a\xff\xff\xff\xff\x07",
                b"\x0b" * 10_000,
                b"\x08\x01",
            ):
                with refused(Code.INVALID_ARGUMENT, f" {method}Request, or one"):
                    raw.call(method, garbage)
        with refused(Code.INVALID_ARGUMENT, "not a GraphDef"):
            raw.open(b"\x0a\x05ab")
        with refused(Code.INVALID_ARGUMENT, "nested more than 64"):
            raw.open({1: {1: "n", 2: "NoOp", 5: {1: "f", 2: nested}}})
        with refused(Code.UNIMPLEMENTED, "/tensorflow.MasterService/Dance"):
            raw.call("Dance", {})
        with refused(Code.ABORTED, "session 'nobody' is not found"):
            raw.call("RunStep", {1: "nobody"})
        with refused(Code.NOT_FOUND, "absent"):
            raw.call("RunStep", {1: session, 3: "absent" + " é" * 20_000})
        for bytes_ in (
            b"GET / HTTP/1.1\r\nHost: here\r\n\r\n",
            PREFACE + b"\xff" * 99,
        ):
            with socket.create_connection(raw.address) as stranger:
                stranger.sendall(bytes_)
                with contextlib.suppress(ConnectionResetError):
                    while stranger.recv(1000):
                        pass


@case
def damaged_requests():
    x = tf.placeholder(tf.float32, name="x")
    y = on(T1, tf.reduce_sum, x * [1.0, 2.0])
    graph = tf.get_default_graph().as_graph_def()
    rng = random.Random(1)
    feed = {1: "x:0", 2: tf.make_tensor_proto([3.0, 4.0])}

    def damaged(message):
        message = bytearray(encode(message))
        for _ in range(rng.randint(1, 2)):
            message[rng.randrange(len(message))] = rng.choice([0, 1, 2, 7, 20, 127, 255])
        return bytes(message)

    with surviving() as (raw, session):
        for _ in range(150):
            for attempt in ("graph", "step"):
                try:
                    if attempt == "step":
                        raw.call("RunStep", encode({1: session}) + damaged({2: feed, 3: y.name}))
                        continue
                    other = raw.open(damaged({1: list(graph.node)}))
                    raw.call("RunStep", {1: other, 2: feed, 3: y.name, 7: 1})
                    raw.call("CloseSession", {1: other})
                except grpc.RpcError as e:
                    assert e.code() not in (Code.UNAVAILABLE, Code.INTERNAL), e.details()


@case
def bad_feeds():
    x = on(T1, tf.identity, tf.placeholder(tf.float32, name="x"))

    def tensor(*dims, dtype=1, content=b""):
        return {1: dtype, 2: {2: [{1: size} for size in dims]}, 4: content}

    with surviving() as (raw, session):
        for feed, code, words in [
            (tensor(1 << 40, 1 << 40), Code.INVALID_ARGUMENT, "x:0"),
            (tensor(1 << 62), Code.INVALID_ARGUMENT, "x:0"),
            (tensor(-2), Code.INVALID_ARGUMENT, "negative"),
            (tensor(3, content=b"abcd"), Code.INVALID_ARGUMENT, "takes 12 bytes, but has 4"),
            (tensor(1 << 45), Code.RESOURCE_EXHAUSTED, "TENSORLANE_ARENA_LIMIT"),
            (tensor(dtype=99), Code.UNIMPLEMENTED, "number 99"),
            (tensor(dtype=7), Code.INVALID_ARGUMENT, "string"),
            (b"\xff", Code.INVALID_ARGUMENT, "not a TensorProto"),
        ]:
            request = {1: session, 2: {1: "x:0", 2: feed}, 3: x.name}
            with refused(code, words):
                raw.call("RunStep", request)
            body = raw.call("RunStep", request | {7: 1})
            assert body[3] == [code.value[0]] and words in body[4][0].decode(), body


@case
def bad_steps():
    n = tf.placeholder(tf.int64, [None])
    with tf.device(T1):
        picked = tf.gather([1.0, 2.0], n, name="picked")
        filled = tf.fill(n, 1.0, name="filled")
    with surviving(), Remote() as s:
        with raises(tf.errors.InvalidArgumentError, "{{node picked}}"):
            s.run(picked, {n: [0, 2]})
        with raises(tf.errors.ResourceExhaustedError, "TENSORLANE_ARENA_LIMIT"):
            s.run(filled, {n: [1 << 45]})
        with raises(tf.errors.InvalidArgumentError, "{{node filled}}"):
            s.run(filled, {n: [1 << 40, 1 << 40]})
        same(s.run(filled, {n: [2]}), np.ones(2, np.float32))


@case
def unknown_op():
    with surviving() as (raw, _), refused(Code.NOT_FOUND, "Levitate"):
        raw.call("RunStep", {1: raw.open({1: {1: "n", 2: "Levitate"}}), 4: "n"})


@case
def runaway_recursion():
    graph = """
        node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
        node { name: "y" op: "forever" input: "x" device: "/task:1" }
        library { function {
            signature {
                name: "forever"
                input_arg { name: "x" type: DT_FLOAT }
                output_arg { name: "y" type: DT_FLOAT }
            }
            node_def { name: "again" op: "forever" input: "x" }
            ret { key: "y" value: "again:y:0" }
        } }"""
    with surviving() as (raw, _):
        try:
            session = raw.open(text_format.Parse(graph, tf.GraphDef()))
            raw.call("RunStep", {1: session, 2: {1: "x:0", 2: tf.make_tensor_proto(1.0)}, 3: "y:0"})
        except grpc.RpcError as e:
            clear = e.code() in (Code.INVALID_ARGUMENT, Code.RESOURCE_EXHAUSTED)
            assert clear and "forever" in e.details(), f"{e.code()}: {e.details()}"
        else:
            raise AssertionError("it ended")


@case
def repeated_request_ids():
    count = on(T1, tf.Variable, 0, use_resource=True)
    add = count.assign_add(1, read_value=False)
    value = count.read_value()
    with surviving() as (raw, session):
        raw.run(session, count.initializer)
        handle = raw.call("MakeCallable", {1: session, 2: {3: add.name}})[1][0]
        for method, request in [
            ("RunStep", {1: session, 4: add.name, 8: 1}),
            ("RunCallable", {1: session, 2: handle, 4: -2}),
            ("MakeCallable", {1: session, 2: {3: add.name}, 3: 3}),
            ("PartialRunSetup", {1: session, 3: value.name, 5: 4}),
        ]:
            raw.call(method, request)
            with refused(Code.ABORTED, "received twice"):
                raw.call(method, request)
        same(raw.fetch(session, value), 2)
        raw.call("ReleaseCallable", {1: session, 2: handle})
        with refused(Code.INVALID_ARGUMENT, "no callable"):
            raw.call("RunCallable", {1: session, 2: handle})


@case
def stale_graph_versions():
    with surviving() as (raw, session):

        def extend(name, version):
            request = {1: session, 2: {1: {1: name, 2: "NoOp"}}, 3: version}
            return raw.call("ExtendSession", request)[4][0]

        same(extend("a", 0), 1)
        with refused(Code.ABORTED, "version 1, not 0"):
            extend("b", 0)
        with refused(Code.INVALID_ARGUMENT, "'a'"):
            extend("a", 1)
        same(extend("b", 1), 2)
        raw.call("RunStep", {1: session, 4: ["a", "b"]})


@case
def callables_take_run_options():
    blocked, _, _ = blocking_queue()
    free = on(T0, tf.negative, on(T1, tf.constant, 1))
    with surviving() as (raw, session):

        def run(fetch, **options):
            request = {1: session, 2: {2: fetch.name, 4: tf.RunOptions(**options)}}
            return raw.call("RunCallable", {1: session, 2: raw.call("MakeCallable", request)[1]})

        with refused(Code.DEADLINE_EXCEEDED, "timed out after 50ms"):
            run(blocked, timeout_in_ms=50)
        same(len(decode(run(free, output_partition_graphs=True)[2][0])[3]), 2)


@case
def abandoned_steps_are_cancelled():
    blocked, begun, queue = blocking_queue()
    fill = queue.enqueue(1)
    left = queue.size()

    def takes_nothing(abandon, pause):
        with surviving() as (raw, session):
            abandon(raw, session)
            time.sleep(pause)
            raw.run(session, fill)
            return raw.fetch(session, left) == 1

    def cancel(raw, session):
        step = raw.start("RunStep", {1: session, 3: blocked.name})
        eventually(lambda: raw.fetch(session, begun))
        step.cancel()

    def outwait(raw, session):
        with refused(Code.DEADLINE_EXCEEDED):
            raw.call("RunStep", {1: session, 3: blocked.name}, timeout=0.2)

    for abandon in (cancel, outwait):
        # Nothing tells a client when its cancellation has arrived.
        assert any(takes_nothing(abandon, pause) for pause in (0.1, 1, 10)), abandon.__name__


@case
def blocked_steps_starve_no_other_call():
    blocked, begun, _ = blocking_queue()
    with Server() as server:
        raw = Raw(server)
        session = raw.open()
        steps = [raw.start("RunStep", {1: session, 3: blocked.name}) for _ in range(513)]
        eventually(lambda: any(step.done() for step in steps))
        with refused(Code.RESOURCE_EXHAUSTED, "limit of 512 running steps"):
            raw.fetch(session, begun)
        other = raw.open()
        raw.call("CloseSession", {1: session})
        codes = [step.code() for step in steps]
        same(codes.count(Code.RESOURCE_EXHAUSTED), 1)
        assert set(codes) <= {Code.RESOURCE_EXHAUSTED, Code.CANCELLED, Code.ABORTED}, set(codes)
        same(raw.fetch(other, begun), 0)


@case
def a_client_that_stops_reading_holds_up_no_other():
    large = on(T1, tf.zeros, [16 << 20], tf.uint8)
    small = on(T1, tf.constant, 1)

    def frame(kind, flags, stream, payload):
        return len(payload).to_bytes(3, "big") + bytes([kind, flags, 0, 0, 0, stream]) + payload

    with surviving() as (raw, session), socket.create_connection(raw.address) as stalled:
        path = b"/tensorflow.MasterService/RunStep"
        request = encode({1: session, 3: large.name})
        window = (1 << 30).to_bytes(4, "big")
        stalled.sendall(
            PREFACE
            + frame(4, 0, 0, b"\0\4" + window)  # SETTINGS
            + frame(8, 0, 0, window)  # WINDOW_UPDATE
            + frame(1, 4, 1, b"\x83\x86\x04" + bytes([len(path)]) + path)  # HEADERS
            + frame(0, 1, 1, len(request).to_bytes(5, "big") + request)  # DATA
        )
        eventually(lambda: len(stalled.recv(1000, socket.MSG_PEEK)) == 1000)
        same(raw.fetch(session, small), 1)
        with stalled.makefile("rb") as reply:
            same(len(reply.read(16 << 20)), 16 << 20)


@slow_case
def messages_of_up_to_2_gib():
    x = tf.placeholder(tf.uint8)
    n = tf.placeholder(tf.int64)
    echoed = on(T1, tf.identity, x)
    filled = on(T1, tf.fill, [n], np.uint8(1))
    with Remote() as s:
        value = np.resize(np.arange(251, dtype=np.uint8), (2 << 30) - (1 << 20))
        assert np.array_equal(s.run(echoed, {x: value}), value)
        with raises(tf.errors.ResourceExhaustedError, "the limit is 2147483647"):
            s.run(filled, {n: 2 << 30})


@slow_case
def handles_are_limited():
    x = tf.placeholder(tf.float32)
    y = on(T1, tf.negative, x)
    with Server() as server:
        raw = Raw(server)
        session = raw.open()
        for limit, method, request in [
            (16_384, "MakeCallable", {1: session, 2: {1: x.name, 2: y.name}}),
            (1024, "PartialRunSetup", {1: session, 2: x.name, 3: y.name}),
            (4096, "CreateSession", {}),
        ]:
            for _ in range(limit - (method == "CreateSession")):
                raw.call(method, request)
            with refused(Code.RESOURCE_EXHAUSTED, f"limit of {limit}"):
                raw.call(method, request)
        raw.call("CloseSession", {1: session})
        session = raw.open()
        raw.call("MakeCallable", {1: session, 2: {1: x.name, 2: y.name}})
        raw.call("PartialRunSetup", {1: session, 2: x.name, 3: y.name})
