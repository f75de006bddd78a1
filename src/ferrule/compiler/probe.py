"""Proves that a worker can compile, for `ferrule doctor`."""

from ferrule.compiler.compilation import Compilation
from ferrule.errors import CompileError
from ferrule.settings import settings
from ferrule.triton_api import GPUTarget, JITFunction
from ferrule.triton_api.binaries import Request


def _probe():  # type: ignore[no-untyped-def]
    pass


def compile_probe(target: GPUTarget) -> None:
    with settings(disable_caches=True):  # so that it is really compiled, and leaves nothing behind
        compilation = Compilation(Request(JITFunction(_probe), (), {"enable_fp_fusion": True}, target))
        outcome, detail = compilation.future.result()
        if outcome == "unfit":
            raise CompileError(detail)
        compilation.finish()
