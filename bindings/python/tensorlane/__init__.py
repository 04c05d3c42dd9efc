"""Moves arrays between the processes of a job, by one-sided reads.

    world = tensorlane.join()
    if world.rank == 0:
        world.send(1, "activations", numpy.ones((1024, 1024)))
    else:
        x = world.recv(0, "activations").numpy()

It is also a backend of `torch.distributed`, named "tensorlane".
"""

import sys

from ._errors import (
    AbortedError,
    AlreadyExistsError,
    CancelledError,
    DataLossError,
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnavailableError,
    UnimplementedError,
)
from ._job import attach, join
from ._native import VERSION as __version__
from ._native import (
    GpuTensor,
    Group,
    Locality,
    Part,
    Pending,
    PublishedSet,
    Registration,
    Route,
    Server,
    Session,
    Tensor,
    World,
    wait_all,
    wait_any,
)
from ._probing import Envelope, Header

__all__ = [
    "AbortedError",
    "AlreadyExistsError",
    "CancelledError",
    "DataLossError",
    "DeadlineExceededError",
    "Envelope",
    "Error",
    "FailedPreconditionError",
    "GpuTensor",
    "Group",
    "Header",
    "InternalError",
    "InvalidArgumentError",
    "Locality",
    "NotFoundError",
    "OutOfRangeError",
    "Part",
    "Pending",
    "PermissionDeniedError",
    "PublishedSet",
    "Registration",
    "ResourceExhaustedError",
    "Route",
    "Server",
    "Session",
    "Tensor",
    "UnavailableError",
    "UnimplementedError",
    "World",
    "__version__",
    "attach",
    "join",
    "wait_all",
    "wait_any",
]

# If PyTorch comes later, it finds our entry point.
if "torch.distributed" in sys.modules:
    from ._torch import register as _register

    _register()
