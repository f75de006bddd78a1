"""What a lazy host waits for. test_hosts.py has the C++ side."""

import os

PROGRAM = """
    import array, os, sys

    import torch
    import triton
    import triton.language as tl

    import ferrule
    from ferrule.bundles import lazy, native
    from tests.bundles import kernels, pretending
    from tests.standin import activate


    @triton.constexpr_function
    def held_up(pipe):
        return len(open(pipe).read())


    @triton.jit
    def slow(PIPE: tl.constexpr):
        tl.static_assert(held_up(PIPE) == 0)


    if __name__ == "__main__":
        standin, pipe = activate(), sys.argv[1]
        pretending.pretend(standin, setattr)
        exports = [
            ferrule.Example(slow, pipe, grid=lambda given: (2,)),
            ferrule.Example(kernels.scale, kernels.meta(8), 8, 2.0, tl.constexpr(64), grid=lambda given: (3,)),
        ]

        def first_call(name, *arguments):
            lazy.first_call("__main__", name, 0, 0, list(arguments))
            print([each.name for each in standin.take()])

        print(lazy.start("__main__", 0, native.ABI))
        x = torch.zeros(8)
        tensor = 0, x.data_ptr(), "float32", array.array("q", [8]).tobytes(), array.array("q", [1]).tobytes()
        with open(pipe, "w"):  # opens once the compile has begun, which then lasts until it is closed
            first_call("scale", tensor, (2, 8, "", b"", b""), (2, 2, "", b"", b""))
        first_call("slow")
"""


def test_neither_start_nor_a_first_call_waits_for_another_kernel(standin, run_python, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    done = run_python(PROGRAM, tmp_path / "pipe", FERRULE_COMPILE_WORKERS="2", timeout=120)
    assert done.stdout.splitlines() == ["['slow', 'scale']", "['scale']", "['slow']"]
