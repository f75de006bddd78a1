"""Distinguishes a config's fault from a transient error, such as a signal, a full disk or a lack of memory.

It matches the text of an error, so that it also classifies the reasons in stored and shipped results.
"""

import re

from ferrule.triton_api import CompilationError

_TRANSIENT = re.compile(
    "|".join(
        [
            r"\b(MemoryError|OutOfMemoryError|OSError|PermissionError|FileNotFoundError|BlockingIOError)\b",
            r"(?i:out of memory|bad_alloc|cannot allocate memory|memory allocation failure)",
            r"No space left on device|Disk quota exceeded|Too many open files|Read-only file system|Stale file handle",
            r"Output file .* could not be opened|error code -(1|2|9|15|25)\b",  # the assembler, or a signal to it
            r"died of SIG(?!SEGV|BUS|ILL|FPE|ABRT|TRAP)",
            r"when stream is capturing|during capture|ECC error",
            # Format 2 of the database may hold these. Any kill or Ctrl-C could cause them.
            r"killed during its trial|it hung an earlier process",
        ]
    )
)
# These errors quote the kernel's source, which could match the patterns above by chance.
_QUOTES_THE_KERNEL = re.compile("CompilationError|CompileTimeAssertionFailure|static_assert")


def is_transient(reason: str) -> bool:
    return bool(_TRANSIENT.search(reason)) and not _QUOTES_THE_KERNEL.search(reason)


def is_transient_error(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, OSError | MemoryError) or (
            not isinstance(error, CompilationError) and is_transient(str(error))
        ):
            return True
        error = error.__cause__
    return False
