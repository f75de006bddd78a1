"""A binary that a program launches, from the start of its compile to its launch record."""

import functools
import zlib
from hashlib import sha256
from typing import Any

from ferrule.bundles.tracing.refusal import Require
from ferrule.compiler.compilation import Compilation
from ferrule.errors import summarize
from ferrule.symbolic.expressions import FALSE
from ferrule.triton_api import CompiledKernel, OutOfResources, binary_loader
from ferrule.triton_api.binaries import Request


class Binary:
    def __init__(self, request: Request, config: dict[str, Any], shared_memory: int | None) -> None:
        self.config, self._request, self._shared_memory = config, request, shared_memory
        self._compilation: Compilation | None = None
        self._compiled: CompiledKernel | None = None
        self.refusal: Require | None = None

    def start(self) -> None:
        if self._compilation is None and self._compiled is None and self.refusal is None:
            self._compilation = Compilation(self._request)

    def pause(self) -> None:
        """Takes the compile out of the workers' queue."""
        compilation, self._compilation = self._compilation, None
        if compilation:
            compilation.abandon()

    def finish(self) -> None:
        """Waits for the compile. A binary that fails to compile refuses the calls that reach it."""
        self.start()
        if compilation := self._compilation:
            try:
                self._compiled = self._checked(compilation.finish())
            except Exception as error:
                values = " ".join(f"{name}={value}" for name, value in self.config.items())
                why = (
                    f"{self._request.fn.__name__} does not compile{' with ' * bool(values)}{values}: {summarize(error)}"
                )
                self.refusal = Require(FALSE, why, is_limit=True, cause=error)
            self.pause()

    def _checked(self, compiled: CompiledKernel | None) -> CompiledKernel:
        if compiled is None:
            raise RuntimeError("a jit_cache_hook vetoed it")
        binary_loader.check_exportable(compiled)
        if self._shared_memory and compiled.metadata.shared > self._shared_memory:
            raise OutOfResources(compiled.metadata.shared, self._shared_memory, "shared memory")
        return compiled

    @functools.cached_property
    def image(self) -> bytes:
        """A bundle goes to others, so its binaries do not say where the sources were."""
        assert self._compiled
        return binary_loader.without_source_folders(self._compiled)

    def record(self) -> dict[str, Any]:
        """The launch record, as in a manifest. docs/reference/formats.md has the fields."""
        assert self._compiled
        digest = sha256(self.image).hexdigest()
        file = {"binary": f"binaries/{digest[:24]}.cubin", "size": len(self.image), "sha256": digest}
        return {
            **file,
            "crc32": zlib.crc32(self.image),
            "config": self.config,
            **binary_loader.portable_record(self._compiled),
        }
