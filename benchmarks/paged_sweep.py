"""Times block-table decoding under other configs, and profiles `plan`."""

import cProfile
import functools
import pstats

import torch

import ferrule
from benchmarks import paged_attention as bench
from benchmarks.attention_cases import Case
from ferrule import attention
from ferrule.attention import kernel_configs


class Printing:
    peers = False

    def row(self, name, unit, us, **others):
        print(f"  {name}: {us:.1f}, floor {others['floor']:.1f}", flush=True)


def main():
    for sizes, place in (((4, 512, 16, 1), "cuda"), ((48, 2048, 1, 1), "cpu")):
        plan, profile = bench._planner(attention, sizes, place), cProfile.Profile()
        plan(0)
        profile.runcall(lambda plan=plan: [plan(step % 40) for step in range(1000)])
        pstats.Stats(profile).strip_dirs().sort_stats("tottime").print_stats(14)

    bench.Data.planned = lambda data, *_, **__: bench._paged(data)
    bench.device.bytes_per_us()
    bench.device.ROUNDS = 1
    bench.device.device_us = functools.partial(bench.device.device_us, milliseconds=8)
    fp8, usual = torch.float8_e4m3fn, kernel_configs.machine_for
    trials = [(fp8, 0, 1), (fp8, 0, 2), (fp8, 1, 2), (fp8, 2, 1), (bench.DTYPE, 0, 1.5), (bench.DTYPE, 1, 2)]
    for at, (dtype, index, factor) in enumerate(trials):
        wanted = kernel_configs._SMALL[index]
        print(dtype, wanted, "width times", factor)

        def machine_for(*args, factor=factor):
            return (found := usual(*args))._replace(width=int(found.width * factor))

        kernel_configs.machine_for = machine_for
        kernel_configs.tuned_attend = ferrule.autotune([wanted], [])(kernel_configs.attend)
        with ferrule.settings(verify=bool(at % 2)):
            for requests, keys in ((4, 512), (1, 32768), (16, 4096), (32, 8192)):
                bench._device_time(Printing(), f"{requests} x {keys}", Case("decode", (keys,) * requests), dtype)


main()
