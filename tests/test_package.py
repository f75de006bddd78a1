import importlib.metadata
import tomllib

import pytest

import ferrule


def test_only_the_public_names_are_found():
    assert all(callable(getattr(ferrule, name)) and name in dir(ferrule) for name in ferrule.__all__)
    with pytest.raises(AttributeError, match="no attribute 'autotuner'"):
        ferrule.autotuner  # noqa: B018


def test_a_wheel_gets_every_file_that_is_not_python(pytestconfig):
    """The tests run from the source tree, where a file that is left out would still be found."""
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())
    package = pytestconfig.rootpath / "src" / "ferrule"
    patterns = project["tool"]["setuptools"]["package-data"]["ferrule"]
    shipped = {file for pattern in patterns for file in package.glob(pattern)}
    files = {file for file in package.rglob("*.*") if file.suffix not in (".py", ".pyc", ".so")}
    assert package / "py.typed" in shipped
    assert files - shipped - set(package.glob("*/csrc/*")) == set()


def test_the_math_module_loads_on_first_use_and_without_torch(run_python):
    source = "import sys, ferrule; print(ferrule.math.__name__, 'torch' in sys.modules)"
    assert run_python(source).stdout == "ferrule.math False\n"


def test_the_version_is_the_installed_one():
    assert ferrule.__version__ == importlib.metadata.version("ferrule")


def test_importing_the_package_or_its_command_loads_nothing_heavy(run_python):
    source = """
        import sys, ferrule
        print(*sorted(name for name in sys.modules if name.startswith("ferrule.")))
        import ferrule.cli
        print({'torch', 'triton', 'sqlalchemy'} & set(sys.modules))
    """
    assert run_python(source).stdout == "ferrule.errors ferrule.locks ferrule.log ferrule.settings\nset()\n"


@pytest.mark.versions
def test_importing_and_decorating_open_nothing(run_python, cache_dir):
    run_python(
        """
        import os, sys
        import torch, triton, triton.language as tl

        def held():
            drivers = triton.runtime.driver._active, triton.runtime.driver._default, torch.cuda.is_initialized()
            return drivers, os.listdir("/proc/self/fd"), os.listdir("/proc/self/task")

        def audit(event, arguments):
            path = str(arguments[0]) if arguments else ""
            is_code = ".py" in os.path.basename(path) or "__pycache__" in path or path.isdigit()
            watched = ("open", "os.mkdir", "os.fork", "socket.", "subprocess.", "sqlite3.", "ctypes.dlopen")
            if event.startswith(watched) and not is_code:
                opened.append((event, arguments))

        before, opened = held(), []
        sys.addaudithook(audit)
        from ferrule import Space, autotune, jit, patch
        assert not {"ferrule.codegen", "ferrule.math", "ferrule.ops", "ferrule.workloads"} & set(sys.modules)
        from ferrule import *
        import ferrule.attention, ferrule.compat

        patch()

        @heuristics({"EVEN": lambda args: args["n"] % 2 == 0})
        @autotune([Config({"BLOCK": 16}), Config({"BLOCK": 32})], ["n"], cache_results=True)
        @jit
        def kernel(x, n, EVEN: tl.constexpr, BLOCK: tl.constexpr):
            pass

        @pointwise
        @jit
        def scalar(x):
            return x

        dispatch(lambda x: None, race=True).register("hopper", targets="sm_90")(lambda x: x)
        device("sm_90")
        kernel[(1,)]
        assert not opened, opened
        assert held() == before
        assert not {"jinja2", "sqlalchemy", "torch._dynamo"} & set(sys.modules)
        """
    )
    assert not cache_dir.exists()
