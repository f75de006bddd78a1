"""Formats stored values for the commands and the report."""

import json
import re
import time
from collections.abc import Mapping
from typing import Any

from ferrule.store.records import Family, Problem
from ferrule.store.tuning_results import is_crash_record

SHORT_ID = 10


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def value_label(value: Any) -> str:
    if isinstance(value, list):
        return f"({','.join(map(value_label, value))})"
    if isinstance(value, dict) and list(value) == ["is"]:  # a value that JSON cannot hold, described
        return str(value["is"])
    return str(value)


def pairs_label(values: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value_label(value)}" for name, value in values.items())


def config_label(config: str) -> str:
    values = {name: value for name, value in json.loads(config).items() if (name, value) != ("num_ctas", 1)}
    return pairs_label(values) or "(no values)"


def dtypes_label(problem: Problem) -> str:
    return " ".join(dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in json.loads(problem.dtypes).values()))


def shape_label(problem: Problem) -> str:
    buckets, key = json.loads(problem.buckets), json.loads(problem.key)
    return " ".join(f"{name}{'~' if name in buckets else '='}{value_label(value)}" for name, value in key.items())


def key_label(problem: Problem) -> str:
    """The key as `ferrule run` shows it, followed by the constants and any subset."""
    if is_crash_record(problem):
        return "(any key)"
    constants = pairs_label(json.loads(problem.constants))
    parts = shape_label(problem), dtypes_label(problem), constants and f"[{constants}]", problem.subset and "(subset)"
    return " ".join(filter(None, parts)) or "(no key)"


def family_label(family: Family) -> str:
    return f"{family.kernel} on {family.device}, {family.compiler}, code {family.code[:SHORT_ID]}, {family.timer}"


def figure(value: float | None) -> str:
    """Four significant digits, or all the digits before the point."""
    if value is None:
        return "-"
    return f"{value:.0f}" if 1000 <= value < 1e12 else re.sub(r"\.$", "", f"{value:#.4g}")


def moment(seconds: float, layout: str = "%Y-%m-%dT%H:%M:%SZ") -> str:
    return time.strftime(layout, time.gmtime(seconds))


def day(seconds: float) -> str:
    return moment(seconds, "%Y-%m-%d")
