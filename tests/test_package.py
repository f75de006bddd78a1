import importlib.metadata
import re

import pytest

import ferrule
from tests.launch.helpers import define

PUBLIC = """
    Config FerruleError Space StridedBuffer autotune cdiv compile_async device dispatch enable heuristics jit matmul
    next_power_of_2 patch pointwise reduction register_policy register_strategy scan settings warm
"""


def test_the_public_names():
    assert sorted(ferrule.__all__) == PUBLIC.split()
    assert all(callable(getattr(ferrule, name)) and name in dir(ferrule) for name in ferrule.__all__)
    with pytest.raises(AttributeError, match="no attribute 'autotuner'"):
        ferrule.autotuner  # noqa: B018


def test_the_public_names_of_attention(pytestconfig):
    guide = (pytestconfig.rootpath / "docs" / "attention.md").read_text()
    assert len(ferrule.attention.__all__) == 24
    assert [name for name in ferrule.attention.__all__ if name.removesuffix("_inplace") not in guide] == []


def test_the_math_module_loads_on_first_use_and_without_torch(run_python):
    source = "import sys, ferrule; print(ferrule.math.__name__, 'torch' in sys.modules)"
    assert run_python(source).stdout == "ferrule.math False\n"


def test_the_version_is_the_installed_one():
    assert ferrule.__version__ == importlib.metadata.version("ferrule")


def test_importing_the_package_or_its_command_loads_nothing_heavy(run_python):
    source = "import sys, ferrule.cli; print({'torch', 'triton', 'sqlalchemy'} & set(sys.modules))"
    assert run_python(source).stdout == "set()\n"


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


def test_the_examples_of_matrix_products_and_quantization_run(pytestconfig):
    for name in ("matmul", "quantization"):
        page = (pytestconfig.rootpath / "docs" / f"{name}.md").read_text()
        scope = define("\n".join(re.findall("```python\n(.*?)```", page, re.DOTALL)), {})
        assert scope["y"].isfinite().all()


def test_the_readmes_example_runs(run_python, pytestconfig):
    readme = (pytestconfig.rootpath / "README.md").read_text()
    example = readme.partition("```python\n")[2].partition("```")[0]
    assert run_python(example + "print(len(halve.cache))").stdout.strip() == "1"


@pytest.mark.parametrize(("name", "kernel"), [("pointwise", "copy_flat"), ("reductions", "recurrence_row")])
def test_the_examples_of_a_page_run(run_python, pytestconfig, name, kernel):
    page = (pytestconfig.rootpath / "docs" / f"{name}.md").read_text()
    assert f"def {kernel}(" in run_python("\n".join(re.findall("```python\n(.*?)```", page, re.DOTALL))).stdout
