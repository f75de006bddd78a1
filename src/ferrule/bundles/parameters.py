"""An exported function's parameters, as a manifest lists them."""

from typing import NamedTuple

# The runtime supplies a program's first inputs: the workspace, and the number of multiprocessors.
RUNTIME_INPUTS = 2
MAX_RANK = 16

# The C++ type for each PyTorch dtype name. include/ferrule/lazy.hpp has the inverse.
ELEMENTS = {
    "bool": "bool",
    "float32": "float",
    "float64": "double",
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{name: f"::ferrule::{name}" for name in ("float16", "bfloat16")},
    **{f"float8_{name}": f"::ferrule::float8_{name}" for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
}
NUMBERS = {"bool": "bool", "int": "int64_t", "uint": "uint64_t", "float": "double"}


class Parameter(NamedTuple):
    name: str
    type: str  # a key of ELEMENTS for a tensor, and else of NUMBERS
    is_tensor: bool = False
    rank: int = 0
    is_measured: bool = False  # whether the program reads the tensor's sizes or strides

    @property
    def input_count(self) -> int:
        """A tensor has its address, its sizes and its strides."""
        return 1 + 2 * self.rank

    def __str__(self) -> str:
        if not self.is_tensor:
            return f"{self.name}: {self.type}"
        return f"{self.name}: {self.type}{f'[{self.rank}-d]' if self.is_measured else '*'}"
