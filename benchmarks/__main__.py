"""`python -m benchmarks SUITE`: check and time ferrule beside its peers."""

import argparse
import contextlib
import importlib
import sys
from pathlib import Path

import torch

from benchmarks.session import RESULTS, Session
from ferrule.errors import SettingError

SUITES = (
    "launch",
    "tuning",
    "calls",
    "pointwise",
    "reductions",
    "fusion",
    "models",
    "training",
    "attention",
    "serving",
    "generation",
    "matmul",
    "lowbit",
    "export",
    "cpu",
    "dispatch",
    "fleet",
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument(
        "--only",
        nargs="+",
        default=[],
        metavar="SUBSTRING",
        help="run the parts whose names contain one of these, and merge their rows into the existing results",
    )
    parser.add_argument("--no-peers", action="store_true", help="time ferrule alone")
    parser.add_argument("--output", type=Path, default=RESULTS, metavar="DIR", help="where SUITE.json goes")
    parser.add_argument("--commit", help="the commit to record, where git cannot tell")
    parser.add_argument(
        "--routed",
        nargs="+",
        default=[],
        metavar="NAMES",
        help="for the suite models: sets of operators to time beside the default one, such as add,mul or default,-neg",
    )
    options = parser.parse_args()

    suite = importlib.import_module(f"benchmarks.{options.suite}")
    parts = suite.PARTS
    for word in options.only:
        if not any(word in name for name in parts):
            parser.error(f"no part's name contains {word!r}. The parts are: {'; '.join(parts)}")
    if getattr(suite, "NEEDS_GPU", True) and not torch.cuda.is_available():
        parser.error(f"the {options.suite} suite needs an NVIDIA GPU")
    if options.routed:
        if options.suite != "models":
            parser.error("--routed is for the models suite")
        try:
            suite.compare(options.routed)
        except SettingError as error:
            parser.error(str(error))

    session = Session(
        options.output / f"{options.suite}.json",
        commit=options.commit,
        peers=not options.no_peers,
        merge=bool(options.only),
    )
    chosen = [name for name in parts if not options.only or any(word in name for word in options.only)]
    with suite.prepare(session, chosen) if hasattr(suite, "prepare") else contextlib.nullcontext():
        for name in chosen:
            session.say(f"== {name}")
            with session.attempt(name):
                parts[name](session)
    return session.finish()


if __name__ == "__main__":
    sys.exit(main())
