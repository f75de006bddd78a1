"""The launches that a decoder would make on a GPU that is absent."""

import contextlib
from unittest import mock

import ferrule
from ferrule.attention import backend_choice
from ferrule.hardware.runtime import parse_target
from ferrule.launch.launcher import make_request
from ferrule.launch.layers import base_function
from tests import targets


@contextlib.contextmanager
def collected(target="sm_90"):
    with (
        ferrule.settings(cpu_backend="interpreter"),
        mock.patch.object(backend_choice, "_torch_first_if", lambda _, names: sorted(names, key="torch".__eq__)),
        mock.patch.multiple(targets, KERNELS=[], KERNEL_MAKERS=[]),  # so that a rehearsal sees these too
        targets.collecting(target) as launches,
    ):
        yield launches


def binaries(launches, target="sm_90"):
    """One launch for each binary, by what the binary is specialized on."""
    found = {}
    for launch in launches:
        fn, config = base_function(launch.kernel), launch.configs(target)[0]
        kwargs = launch.kwargs | (config.all_kwargs() if config else {})
        found.setdefault((fn.__name__, make_request(fn, launch.args, kwargs, parse_target(target)).key), launch)
    return found
