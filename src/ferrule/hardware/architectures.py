"""The table of GPU architectures, and the names of targets."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ferrule.errors import DeviceError
from ferrule.torch_api.constants import constant_when_traced

Version = tuple[int, int]

FEATURES = ("bf16", "fp4", "fp8", "pdl", "tma")
VENDORS = ("amd", "cpu", "nvidia")


@dataclass(frozen=True)
class Architecture:
    """Limits are for one multiprocessor. Rates are its dense operations in one clock, by the operands' bits."""

    shared_kib: int
    threads: int
    features: str
    cuda: Mapping[str, Version] = field(default_factory=dict)  # the first release with each suffix
    matrix: Mapping[int, int] = field(default_factory=dict)
    vector: Mapping[int, int] = field(default_factory=dict)
    transfers: int = 2  # on each line of the memory bus, in one cycle of the clock that the driver reports


_HOPPER = "bf16 fp8 pdl tma"
_BLACKWELL = f"{_HOPPER} fp4"
_SINCE_12_8 = {"": (12, 8), "a": (12, 8), "f": (12, 9)}
_SINCE_12_9 = dict.fromkeys(_SINCE_12_8, (12, 9))
_SINCE_13_0 = dict.fromkeys(_SINCE_12_8, (13, 0))
_SMALL_MATRIX = {8: 2048, 16: 1024, 32: 512}
_SMALL_VECTOR = {16: 256, 32: 256, 64: 4}
_LARGE_MATRIX = {8: 16384, 16: 8192, 32: 4096}
_CDNA_VECTOR = {32: 256, 64: 128}

# A rate that is left out is not known, or has no hardware.
ARCHITECTURES = {
    "sm_75": Architecture(64, 1024, "", {"": (10, 0)}, {8: 2048, 16: 1024}, {16: 256, 32: 128, 64: 4}),
    "sm_80": Architecture(
        164, 2048, "bf16", {"": (11, 0)}, {8: 4096, 16: 2048, 32: 1024, 64: 128}, {16: 512, 32: 128, 64: 64}
    ),
    "sm_86": Architecture(100, 1536, "bf16", {"": (11, 1)}, _SMALL_MATRIX, _SMALL_VECTOR),
    "sm_87": Architecture(164, 1536, "bf16", {"": (11, 4)}, vector={32: 256}),
    "sm_88": Architecture(100, 1536, "bf16", {"": (13, 0)}),
    "sm_89": Architecture(100, 1536, "bf16 fp8", {"": (11, 8)}, _SMALL_MATRIX, _SMALL_VECTOR),
    "sm_90": Architecture(
        *(228, 2048, _HOPPER, {"": (11, 8), "a": (12, 0)}),
        matrix={8: 8192, 16: 4096, 32: 2048, 64: 256},
        vector={16: 512, 32: 256, 64: 128},
    ),
    "sm_100": Architecture(228, 2048, _BLACKWELL, _SINCE_12_8, _LARGE_MATRIX, {32: 256, 64: 128}),
    "sm_101": Architecture(228, 1536, _BLACKWELL, _SINCE_12_8, vector={32: 256}),
    "sm_103": Architecture(228, 2048, _BLACKWELL, _SINCE_12_9, _LARGE_MATRIX, {32: 256}),
    "sm_110": Architecture(228, 1536, _BLACKWELL, _SINCE_13_0, vector={32: 256}),
    "sm_120": Architecture(100, 1536, _BLACKWELL, _SINCE_12_8, _SMALL_MATRIX, _SMALL_VECTOR),
    "sm_121": Architecture(100, 1536, _BLACKWELL, _SINCE_12_9, {8: 2048, 16: 1024}, {32: 256}),
    "gfx90a": Architecture(64, 2048, "bf16", {}, {8: 1024, 16: 1024, 32: 256, 64: 256}, _CDNA_VECTOR),
    # HIP reports the memory controller's clock, which for HBM3 is a quarter of the data rate.
    "gfx942": Architecture(64, 2048, "bf16 fp8", {}, {8: 4096, 16: 2048, 32: 1024, 64: 256}, _CDNA_VECTOR, 4),
    "gfx950": Architecture(160, 2048, "bf16 fp4 fp8", {}, {8: 8192, 16: 4096, 32: 256, 64: 128}, _CDNA_VECTOR, 4),
}

# The first compute capability with each feature whose instructions need no "a" or "f" target, and so carry forward.
_IN_PLAIN_PTX = {"bf16": 80, "fp8": 89, "pdl": 90, "tma": 90}


class Target(NamedTuple):
    architecture: str
    suffix: str = ""
    number: int | None = None  # NVIDIA's compute capability, as in 90

    @property
    def warp_size(self) -> int:
        return 64 if self.architecture.startswith("gfx9") else 32


def read_target(name: str) -> Target:
    """Parse a target's name. An architecture that the table lacks is accepted, since Triton may know it."""
    text = str(name).strip().lower()
    if re.fullmatch(r"gfx[0-9a-f]{3,4}", text):
        return Target(text)
    nvidia = re.fullmatch(r"sm_?([1-9]\d{1,2})([af]?)", text)
    if not nvidia:
        raise DeviceError(f"{name!r} is not a target. Name one as in 'sm_90' or 'gfx942'.")
    target = Target(f"sm_{nvidia[1]}", nvidia[2], int(nvidia[1]))
    known = ARCHITECTURES.get(target.architecture)
    if known and target.suffix not in known.cuda:
        variants = ", ".join(target.architecture + suffix for suffix in known.cuda)
        raise DeviceError(f"{name!r} is not a target: there is no such variant. Choose from: {variants}.")
    return target


def features_of(target: Target) -> frozenset[str]:
    """An architecture outside the table has the features that all its vendor's later GPUs keep."""
    if known := ARCHITECTURES.get(target.architecture):
        return frozenset(known.features.split())
    if target.number:
        return frozenset(feature for feature, since in _IN_PLAIN_PTX.items() if target.number >= since)
    # CDNA, and RDNA from its third generation. AMD's FP8 formats differ between generations.
    version = int(target.architecture.removeprefix("gfx"), 16)
    return frozenset(["bf16"] if version == 0x908 or 0x940 <= version < 0x1000 or version >= 0x1100 else [])


def _family(number: int) -> int:
    return 11 if number == 101 else number // 10  # CUDA 13 renamed sm_101 to sm_110


@constant_when_traced
def covers(pattern: str, vendor: str, architecture: str) -> bool:
    """Whether code that is declared for `pattern` may run on this architecture. Newer does not imply supported."""
    text = str(pattern).strip().lower()
    if text in VENDORS:
        return text == vendor
    wanted, open_ended = read_target(text.removesuffix("+")), text.endswith("+")
    if open_ended and (wanted.number is None or wanted.suffix):
        raise DeviceError(f"{pattern!r} is not a target: '+' only follows a plain NVIDIA one, as in 'sm_80+'.")
    if wanted.number is None or vendor != "nvidia":
        return wanted.architecture == architecture
    number = int(architecture.removeprefix("sm_"))
    if wanted.suffix == "f":
        return _family(number) == _family(wanted.number) and number >= wanted.number
    return number >= wanted.number if open_ended else number == wanted.number
