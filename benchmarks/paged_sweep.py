"""Times block-table decoding under other configs."""

import sys

import ferrule
from benchmarks import device
from benchmarks import paged_attention as bench
from benchmarks.attention_cases import Case, Data
from ferrule.attention import block_table_plan, kernel_configs
from ferrule.attention.kernel_configs import _config

device.ROUNDS = 1
block_table_plan._REQUEST_BLOCKS = (256,)
CONFIGS = [_config(64, 4, 3), _config(64, 2, 2), _config(128, 4, 3), _config(32, 4, 3), _config(64, 4, 2)]
KERNELS = {
    f"{each.kwargs['KEYS']}/{each.num_warps}/{each.num_stages}": ferrule.autotune([each], [])(kernel_configs.attend)
    for each in (CONFIGS[int(at)] for at in sys.argv[1])
}
SIZES = [(16, 4096), (64, 4096), (4, 512), (32, 8192), (48, 2048), (100, 1500), (256, 1024), (1, 32768), (24, 3000)]
for case in [*(Case("decode", (keys,) * count) for count, keys in SIZES), bench.DECODES[list(bench.DECODES)[-1]]]:
    data, replays = Data(case), {}
    for name, kernel in KERNELS.items():
        kernel_configs.tuned_attend = kernel
        with ferrule.settings(verify=True):
            replays[name] = bench._replay(bench._paged(data))
    times = {name: round(us, 1) for name, us in device.device_medians(replays, ()).items()}
    print(len(case.lengths), case.lengths[0], times, flush=True)
