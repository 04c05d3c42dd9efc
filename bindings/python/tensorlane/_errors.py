"""The exceptions. Most are also of the built-in kind that a caller would expect."""


class Error(RuntimeError):
    """Any failure of tensorlane's."""

    __module__ = "tensorlane"

    rank: int | None = None
    """The rank whose death, silence or failure is the cause, if one is."""


class CancelledError(Error):
    """The call was given up."""


class InvalidArgumentError(Error, ValueError):
    """An argument, a setting or a file is wrong."""


class DeadlineExceededError(Error, TimeoutError):
    """The time allowed ran out."""


class NotFoundError(Error, LookupError):
    """Nothing has that name or version."""


class AlreadyExistsError(Error):
    """The name is taken."""


class PermissionDeniedError(Error, PermissionError):
    """A secret or a permission was refused."""


class ResourceExhaustedError(Error):
    """A limit was reached."""


class FailedPreconditionError(Error):
    """The call is not possible now, as after the world's `close` or in a forked child."""


class AbortedError(Error):
    """Another rank gave up, or the session is closed."""


class OutOfRangeError(Error):
    """There is nothing more to read, as in a queue that is closed and empty."""


class UnimplementedError(Error, NotImplementedError):
    """This build cannot do what was asked."""


class InternalError(Error):
    """The system or a peer broke its contract."""


class UnavailableError(Error, ConnectionError):
    """A rank has died, gone silent or left."""


class DataLossError(Error):
    """Stored data is damaged."""


# By gRPC's status code.
_CLASSES: dict[int, type[Error]] = {
    1: CancelledError,
    3: InvalidArgumentError,
    4: DeadlineExceededError,
    5: NotFoundError,
    6: AlreadyExistsError,
    7: PermissionDeniedError,
    8: ResourceExhaustedError,
    9: FailedPreconditionError,
    10: AbortedError,
    11: OutOfRangeError,
    12: UnimplementedError,
    13: InternalError,
    14: UnavailableError,
    15: DataLossError,
}
for _class in _CLASSES.values():
    _class.__module__ = Error.__module__


def of(code: int, message: str, rank: int | None) -> Error:
    error = _CLASSES.get(code, Error)(message)
    error.rank = rank
    return error
