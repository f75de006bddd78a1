"""Importing this puts a whole process on the stand-in GPU, with what `ferrule tune` needs of one."""

import torch

from ferrule.tune import timers
from ferrule.workloads import tensor_specs
from tests.standin import activate

standin = activate()
tensor_specs.allocate = lambda size, device: standin.tensor(size, dtype=torch.uint8, device=device.index)
timers.make_timer = lambda device: timers.ClockTimer()
