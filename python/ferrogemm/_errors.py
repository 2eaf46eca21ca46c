"""The exceptions that the native module raises."""


class Error(RuntimeError):
    """The base of this package's exceptions, and the class of the driver's failures."""

    __module__ = "ferrogemm"


class InvalidArgumentError(Error, ValueError):
    """An argument is wrong on any machine. The message names it, and no output was touched."""

    __module__ = "ferrogemm"


class ArgumentTypeError(InvalidArgumentError, TypeError):
    """An argument is the wrong kind of object, or has a dtype that no operation takes."""

    __module__ = "ferrogemm"


class CheckpointError(InvalidArgumentError):
    """A model's files cannot be read. The message names the file, and the tensor if any."""

    __module__ = "ferrogemm"


class UnsupportedError(Error, NotImplementedError):
    """The call is well formed, but there is no kernel for it. No output was touched."""

    __module__ = "ferrogemm"


class UnavailableError(Error):
    """The driver, NVRTC or torch is missing. The message says what to install."""

    __module__ = "ferrogemm"


class CompileError(Error):
    """The compiler refused a kernel, or did not finish in time. The message names the kernel."""

    __module__ = "ferrogemm"


class OutOfMemoryError(Error, MemoryError):
    """There was no room for an operation's scratch memory."""

    __module__ = "ferrogemm"
