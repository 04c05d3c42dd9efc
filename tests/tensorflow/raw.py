"""A gRPC client that sends what TensorFlow's would not. The package has no master_pb2."""

import contextlib
from collections import defaultdict

import grpc
from harness import PATIENCE, target, tf

Code = grpc.StatusCode


def varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def encode(fields):
    """A message from {number: value}, where a list is a repeated field."""
    out = []
    for number, values in fields.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, int):
                out += [varint(number << 3), varint(value)]
                continue
            if isinstance(value, dict):
                value = encode(value)
            elif isinstance(value, str):
                value = value.encode()
            elif not isinstance(value, bytes):
                value = value.SerializeToString()
            out += [varint(number << 3 | 2), varint(len(value)), value]
    return b"".join(out)


def decode(data):
    """{number: [value, ...]} of a message of varints and bytes."""

    def number():
        nonlocal data
        end = next(at for at, byte in enumerate(data) if byte < 128) + 1
        digits = data[:end]
        data = data[end:]
        return sum((byte & 127) << 7 * at for at, byte in enumerate(digits))

    fields = defaultdict(list)
    while data:
        key = number()
        value = number()
        if key & 7 == 2:
            value, data = data[:value], data[value:]
        fields[key >> 3].append(value)
    return fields


class Raw:
    def __init__(self, server=None):
        address = (server.target if server else target()).removeprefix("grpc://")
        self.address = tuple(address.split(":"))
        self.channel = grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])

    def start(self, method, request, timeout=PATIENCE):
        call = self.channel.unary_unary(f"/tensorflow.MasterService/{method}")
        return call.future(encode(request) if isinstance(request, dict) else request, timeout)

    def call(self, method, request, timeout=PATIENCE):
        return decode(self.start(method, request, timeout).result())

    def open(self, graph=None):
        """The handle of an isolated session, by default on the default graph."""
        graph = tf.get_default_graph().as_graph_def() if graph is None else graph
        config = tf.ConfigProto(isolate_session_state=True)
        return self.call("CreateSession", {1: graph, 2: config})[1][0]

    def run(self, session, *targets):
        self.call("RunStep", {1: session, 4: [it.name for it in targets]})

    def fetch(self, session, tensor):
        named = decode(self.call("RunStep", {1: session, 3: tensor.name})[1][0])
        return tf.make_ndarray(tf.make_tensor_proto(0).FromString(named[2][0]))


@contextlib.contextmanager
def refused(code, mentions=""):
    try:
        yield
    except grpc.RpcError as e:
        assert e.code() == code and mentions in e.details(), f"{e.code()}: {e.details()[:300]}"
    else:
        raise AssertionError(f"no {code}")
