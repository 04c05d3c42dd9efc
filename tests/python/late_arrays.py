"""A producer of CUDA arrays that punishes a missing wait.

Its kernels run late, on a stream of its own, and a block is overwritten as soon as it is dropped.
It calls only the driver, so it runs on the double of CUDA and on a real GPU.
"""

import contextlib
import ctypes
import functools
import os
import subprocess
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path

import numpy as np

IS_REAL = "REAL_GPU" in os.environ
LATE_MICROSECONDS = 20_000
_LIBC = ctypes.CDLL(None)
_DLPACK_CUDA = 2


@functools.cache
def library_path():
    """The `LD_LIBRARY_PATH` of a rank that is to have a GPU."""
    usual = os.environ.get("LD_LIBRARY_PATH", "")
    if IS_REAL:
        return usual
    folder = Path("cuda-double").resolve()
    folder.mkdir(exist_ok=True)
    source = Path(__file__).parents[1] / "support/cuda/double.cc"
    flags = ["-std=c++20", "-shared", "-fPIC", "-Wl,-z,nodelete"]
    subprocess.run(["c++", *flags, source, "-o", folder / "libcuda.so.1"], check=True)
    (folder / "libnvrtc.so.12").symlink_to("libcuda.so.1")
    return f"{folder}:{usual}"


def call(name, *arguments):
    status = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    assert status == 0, (name, status)


@functools.cache
def _context():
    context = c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), 0)
    return context


@functools.cache
def stream(_name="kernels"):
    made = c_void_p()
    call("cuCtxPushCurrent_v2", _context())
    call("cuStreamCreate", byref(made), 1)
    return made


def delay():
    call("cuLaunchHostFunc", stream(), _LIBC.usleep, c_void_p(LATE_MICROSECONDS))


@contextlib.contextmanager
def held():
    """The producer's stream stands still meanwhile, so a call that waits for it never returns."""
    semaphore = ctypes.create_string_buffer(64)
    _LIBC.sem_init(semaphore, 0, 0)
    call("cuLaunchHostFunc", stream(), _LIBC.sem_wait, semaphore)
    try:
        yield
    finally:
        _LIBC.sem_post(semaphore)
        call("cuStreamSynchronize", stream())


def _write_now(address, values):
    source = c_void_p(values.ctypes.data)
    call("cuMemcpyHtoDAsync_v2", c_uint64(address), source, c_size_t(values.nbytes), stream("now"))
    call("cuStreamSynchronize", stream("now"))


def _allocate(nbytes):
    address = c_uint64()
    stream()
    call("cuMemAlloc_v2", byref(address), c_size_t(max(nbytes, 1)))
    return address.value


class _Block:
    """NumPy works out views of it, and never reads it."""

    def __init__(self, address, like, owner=None):
        self.address = address
        self.nbytes = like.nbytes
        self.owner = owner
        self.__array_interface__ = like.__array_interface__ | {"data": (address, False)}

    def __del__(self):
        if self.owner is None:
            # Any thread may drop it.
            call("cuCtxPushCurrent_v2", _context())
            _write_now(self.address, np.full(max(self.nbytes, 1), 0xEE, np.uint8))
            call("cuCtxPopCurrent_v2", byref(c_void_p()))


def _tensor_in(capsule):
    """The words of a `DLTensor`: its address, and then its device."""
    pointer = ctypes.pythonapi.PyCapsule_GetPointer
    pointer.restype = c_void_p
    return (c_uint64 * 2).from_address(pointer(ctypes.py_object(capsule), b"dltensor"))


class LateArray:
    """With `tells_stream` it says which stream it is on, as CuPy does."""

    def __init__(self, view, block, tells_stream=True, ordinal=0):
        self._view = view
        self._block = block
        self._tells_stream = tells_stream
        self.ordinal = ordinal

    @classmethod
    def of(cls, values, tells_stream=True):
        values = np.array(values, order="C")
        block = _Block(_allocate(values.nbytes), values)
        array = cls(np.asarray(block), block, tells_stream)
        array.assign(values)
        return array

    @classmethod
    def from_dlpack(cls, tensor):
        capsule = tensor.__dlpack__(stream=stream().value)
        address, device = _tensor_in(capsule)
        assert device == _DLPACK_CUDA
        block = _Block(address, np.empty(tensor.shape, tensor.dtype), capsule)
        return cls(np.asarray(block), block)

    def assign(self, values):
        """A late kernel that writes the whole block."""
        values = np.ascontiguousarray(values)
        assert values.nbytes == self._block.nbytes
        source = _allocate(values.nbytes)
        _write_now(source, values)
        delay()
        addresses = (c_uint64(self._block.address), c_uint64(source))
        call("cuMemcpyDtoDAsync_v2", *addresses, c_size_t(values.nbytes), stream())

    def numpy(self):
        """What the producer's next kernel sees."""
        whole = np.empty(max(self._block.nbytes, 1), np.uint8)
        addresses = (c_void_p(whole.ctypes.data), c_uint64(self._block.address))
        call("cuMemcpyDtoHAsync_v2", *addresses, c_size_t(self._block.nbytes), stream())
        call("cuStreamSynchronize", stream())
        view = self._view
        offset = view.ctypes.data - self._block.address if view.size else 0
        return np.ndarray(view.shape, view.dtype, whole, offset, view.strides)

    def view(self, how):
        return LateArray(how(self._view), self._block, self._tells_stream)

    def reshape(self, shape):
        return self.view(lambda it: it.reshape(shape))

    def __getitem__(self, index):
        return self.view(lambda it: it[index])

    @property
    def __cuda_array_interface__(self):
        return {"stream": stream().value if self._tells_stream else None}

    def __dlpack_device__(self):
        return _DLPACK_CUDA, self.ordinal

    def __dlpack__(self, *, stream=None):
        # As PyTorch does, it exports only on the current device.
        current = ctypes.c_int()
        call("cuCtxGetDevice", byref(current))
        assert current.value == self.ordinal
        capsule = self._view.__dlpack__()
        _tensor_in(capsule)[1] = _DLPACK_CUDA | self.ordinal << 32
        return capsule


def values_of(tensor):
    """The elements of a `GpuTensor`."""
    return LateArray.from_dlpack(tensor).numpy()
