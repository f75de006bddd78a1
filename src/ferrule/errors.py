"""The errors that ferrule raises. Each also derives from the built-in that Triton raises in its place."""

import difflib
from collections.abc import Iterable


class FerruleError(Exception):
    """Base class of every error that ferrule raises."""


class SettingError(FerruleError, ValueError):
    """A setting, a search space or a decorator's option is invalid."""


class ArgumentError(FerruleError, TypeError, ValueError):
    """A launch has a missing, unknown, repeated or unusable argument."""


class ArgumentOverflowError(ArgumentError, OverflowError):
    """A number is out of range for its parameter. Triton raises OverflowError."""


class DeviceError(FerruleError, ValueError):
    """A launch's tensors are on different devices, or on one that cannot run the kernel."""


class OperandError(FerruleError, RuntimeError, ValueError):
    """A generated operator cannot take an operand's shape, dtype, device or memory. PyTorch raises RuntimeError."""


class UnsupportedError(OperandError, NotImplementedError):
    """An operator of `ferrule.ops` lacks this dtype or option, which PyTorch's may have."""


class DimensionError(OperandError, IndexError):
    """A dimension or an index is out of range. PyTorch raises IndexError."""


class BackendError(FerruleError, ValueError):
    """No back end, or not the one that was asked for, can run a call. `reasons` has each one's refusal."""

    def __init__(self, message: str, reasons: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.reasons = reasons or {}


class GridError(FerruleError, ValueError):
    """A grid is malformed or past the device's limits."""


class LaunchError(FerruleError, RuntimeError):
    """The driver refused a launch, or the interpreter could not run the kernel."""


class CompileError(FerruleError, RuntimeError):
    """The compiler crashed or passed its deadline."""


class TuningError(FerruleError, RuntimeError):
    """No config is left to choose, or one of them broke the device."""


class FrozenError(FerruleError, RuntimeError):
    """Frozen mode met a key or a binary that was not prepared."""


class ExportError(FerruleError, ValueError):
    """A function cannot be exported, or a bundle cannot serve a call."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the closest match, or else all the choices."""
    known = sorted(choices)
    close = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."


def summarize(error: BaseException) -> str:
    """One line for an error. Triton puts the cause of a compile error last, below a source excerpt."""
    while error.__cause__ is not None and not isinstance(error, FerruleError):
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip(" ^")]
    return f"{type(error).__name__}: {lines[-1][:400]}" if lines else type(error).__name__
