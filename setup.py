"""Builds the native launcher, attention's planner and the runtime of bundles. All else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

RUNTIME = "src/ferrule/bundles/cpp"

setup(
    ext_modules=[
        Extension(
            "ferrule.launch._native",
            sources=sorted(glob("src/ferrule/launch/csrc/*.c")),
            depends=glob("src/ferrule/launch/csrc/*.h"),
            libraries=["dl"],
            extra_compile_args=["-O2", "-std=gnu11", "-Wall", "-fvisibility=hidden", "-fno-plt"],
        ),
        Extension(
            "ferrule.attention._planning",
            sources=["src/ferrule/attention/csrc/planning.c"],
            libraries=["m"],
            extra_compile_args=["-O2", "-std=gnu11", "-Wall"],
        ),
        # Only `ferrule.load_bundle` needs it, so a machine without a C++ compiler can do without. ctypes opens it.
        Extension(
            "ferrule.bundles._runtime",
            sources=[f"{RUNTIME}/src/{part}.cpp" for part in ("interpreter", "launching", "loading", "runtime")],
            depends=glob(f"{RUNTIME}/**/*.h*", recursive=True),
            include_dirs=[f"{RUNTIME}/include"],
            libraries=["dl"],
            extra_compile_args=["-O2", "-g0", "-std=c++17", "-Wall", "-fno-semantic-interposition"],
            extra_link_args=["-Wl,-Bsymbolic"],  # a host program may have a runtime of its own
            optional=True,
        ),
    ]
)
