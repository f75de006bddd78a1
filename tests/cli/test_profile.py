"""The file of `ferrule run --profile-json`, which other programs read."""

import json
import os
import types
from pathlib import Path

from ferrule.cli.profile import VERSION, show_profile
from ferrule.workloads.profiler import Row


def test_a_profile_is_written_as_the_sample_of_its_version(tmp_path):
    sample = (Path(__file__).parent / "samples" / f"profile_{VERSION}.json").read_text()
    rows = [Row(**each) for each in json.loads(sample)["kernels"]]
    show_profile(types.SimpleNamespace(rows=lambda: rows), file := tmp_path / "profile.json", os.getpid())
    assert file.read_text() == sample
