"""What `ferrule.enable()` routes when it is not told. The suite `models` measures each operator against PyTorch's."""

DEFAULT = [
    "add",
    "sub",
    "mul",
    "div",
]
