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


class ResourceExhaustedError(Error):
    """A limit was reached."""


class FailedPreconditionError(Error):
    """The call is not possible now, as after `close` or in a forked child."""


class AbortedError(Error):
    """Another rank gave up, or a tensor was lost on its way."""


class UnavailableError(Error, ConnectionError):
    """A rank has died, gone silent or left."""


# By gRPC's status code.
_CLASSES: dict[int, type[Error]] = {
    1: CancelledError,
    3: InvalidArgumentError,
    4: DeadlineExceededError,
    5: NotFoundError,
    8: ResourceExhaustedError,
    9: FailedPreconditionError,
    10: AbortedError,
    14: UnavailableError,
}
for _class in _CLASSES.values():
    _class.__module__ = Error.__module__


def of(code: int, message: str, rank: int | None) -> Error:
    error = _CLASSES.get(code, Error)(message)
    error.rank = rank
    return error
