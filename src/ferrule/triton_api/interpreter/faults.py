"""The errors that stop an interpreted launch, and their messages."""

from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure

from ferrule.errors import LaunchError


class Fault(Exception):
    """The kernel did something wrong. The message ends with the next step."""


class Unsupported(Fault):
    """The kernel is valid, but only a GPU can run it."""

    def __init__(self, operation: str) -> None:
        super().__init__(
            f"the CPU interpreter cannot run {operation}. Pass GPU tensors, or use other triton.language operations."
        )


class Divergent(BaseException):
    """A scalar function, run on many elements at once, needs a single value. Control flow, so not an Exception."""


def explain(kernel: str, error: Exception) -> LaunchError:
    """The error for the user. The first note on `error`, if any, is the innermost statement of the user's code."""
    place = next(iter(getattr(error, "__notes__", ())), "")
    cause: BaseException = error
    while isinstance(cause, CompilationError) and cause.__cause__ is not None:
        cause = cause.__cause__
    if isinstance(cause, Fault):
        reason = str(cause)
    elif isinstance(cause, CompileTimeAssertionFailure):
        reason = f"tl.static_assert failed: {cause.error_message or 'no message'}. Pass arguments that satisfy it."
    else:
        text = cause.error_message if isinstance(cause, CompilationError) else f"{type(cause).__name__}: {cause}"
        reason = f"{str(text).rstrip('. ')}. Correct the kernel or its arguments; if it compiles, pass GPU tensors."
    return LaunchError(f"Kernel {kernel} stopped{' ' if place else ''}{place}: {reason}")
