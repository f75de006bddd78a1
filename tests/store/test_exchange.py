"""The exported format. Files written by earlier releases must go on opening, so a sample is never edited."""

import io
import json
import random
import tracemalloc

import pytest

from ferrule.store import exchange, jsonstream
from ferrule.store.json_files import FormatError
from ferrule.store.records import History, Problem, Timing, to_json
from tests.store.results import exported, history, problem, random_results
from tests.store.test_format import FAMILY, PROBLEM, SAMPLES, TIMINGS, WINNER

SAMPLE = {
    PROBLEM: History(WINNER, {timing.config: timing for timing in TIMINGS}),
    Problem(FAMILY, '{"M":2048,"N":[1.0,null,"\\u00e9"]}', "{}", "{}", '{"spelt": "otherwise"}', "5b5e7"): History(
        None, {}
    ),
    Problem.of_crashes(FAMILY): History(None, {TIMINGS[-1].config: TIMINGS[-1]}),
}
TEXT = exported({problem(1): history(), problem(2): history()})


def read(data):
    return dict(exchange.read("it.json", io.BytesIO(data.encode() if isinstance(data, str) else data)))


def refusal(data):
    with pytest.raises(FormatError, match=r"^it\.json ") as caught:
        read(data)
    return str(caught.value)


@pytest.mark.parametrize("version", range(1, exchange.VERSION + 1))
def test_a_sample_opens_whole(version):
    assert dict(exchange.read_file(str(SAMPLES / f"results_{version}.json"))) == SAMPLE


def test_the_bytes_have_not_changed_without_a_new_version():
    assert exported(SAMPLE).encode() == (SAMPLES / f"results_{exchange.VERSION}.json").read_bytes()


@pytest.mark.parametrize("seed", range(10))
def test_results_survive_any_layout_and_any_cut_between_reads(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(jsonstream, "_CHUNK", rng.randrange(32, 200))
    results = random_results(rng, 20)
    document = json.loads(text := exported(results))
    rng.shuffle(document["results"])
    for layout in (text, json.dumps(document), json.dumps(document, indent=3, sort_keys=True)):
        assert read(layout) == results
    assert text.isascii() and exported(read(text)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_byte_order_marks_and_windows_line_ends(encoding):
    assert read(TEXT.replace("\n", "\r\n").replace("matmul", "核").encode(encoding)) == {
        problem(size, kernel="核"): history() for size in (1, 2)
    }


def test_shapes_are_in_numerical_order_and_a_new_time_changes_one_line():
    results = {problem(size): history() for size in (1024, 9, 128)}
    before, after = exported(results), exported(results | {problem(9): history(64, {32: 30.0, 64: 10.0})})
    assert [item["key"]["M"] for item in json.loads(before)["results"]] == [9, 128, 1024]
    assert sum(old != new for old, new in zip(before.splitlines(), after.splitlines(), strict=True)) == 1


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (["kernel"], 7, ".kernel must be a string"),
        (["device"], "a\0b", ".device must be a string without NUL"),
        (["subset"], "\ud800", ".subset must be a string without NUL or half"),
        (["key"], [1], ".key must be an object"),
        (["key"], "{", ".key must be an object"),
        (["key"], {"M": 1}, " repeats the kernel and key"),
        (["key", "M"], 10**400, ".key holds a number that is not finite"),
        (["constants", "c"], [float("nan")], ".constants holds a number that is not finite"),
        (["key", "M"], json.loads("[" * 64 + "]" * 64), ".key is nested deeper than the limit of 64"),
        (["kernal"], "k", " has the unknown field 'kernal'. Did you mean 'kernel'?"),
        (["winner"], {}, ".winner lacks the field 'checked'"),
        (["winner"], False, ".winner must be an object, not false"),
        (["winner", "search"], None, ".winner.search must be a string"),
        (["timings"], {}, ".timings must be an array"),
        (["timings", 1], 3, ".timings[1] must be an object"),
        (["timings", 1, "status"], ["timed"], ".timings[1].status must be one of timed, failed"),
        (["timings", 1, "median_us"], None, ".timings[1].median_us must be a finite number"),
        (["timings", 1, "low_us"], -1, ".timings[1].low_us must be a finite number, 0 or more, not -1"),
        (["timings", 1, "high_us"], float("inf"), ".timings[1].high_us must be a finite number"),
        (["timings", 1, "high_us"], True, ".timings[1].high_us must be a finite number"),
        (["timings", 1, "samples"], 2**31, ".timings[1].samples must be a whole number from 0 to 2147483647"),
        (["timings", 1, "reason"], 0, ".timings[1].reason must be a string"),
        (["timings", 1, "config", "BLOCK"], 32, ".timings[1] repeats the config"),
    ],
)
@pytest.mark.parametrize("version_last", [False, True])
def test_a_bad_field_is_named_with_its_place(path, value, words, version_last):
    document = json.loads(TEXT)
    parent = document["results"][1]
    for step in path[:-1]:
        parent = parent[step]
    parent[path[-1]] = value
    text = json.dumps(document, indent=1, sort_keys=version_last)
    line = [number for number, line in enumerate(text.split("\n"), 1) if line == "  {"][1]
    assert f"is damaged at line {line}: results[1]{words}" in refusal(text)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("", "is not a file of the format 'ferrule results'"),
        ("[]", "is not a file of the format"),
        ("{}", "is not a file of the format"),
        ('{"format": "ferrule workload", "version": 1}\n{}', "but 'ferrule workload'"),
        ('{"format": "ferrule results", "version": 2, "results": 0}', "version 2, and this ferrule reads up to 1"),
        ('{"format": "ferrule results", "results": [{"new": 1}], "version": 2}', "version 2, and this ferrule"),
        ('{"format": "ferrule results", "version": "1"}', "its version is '1'"),
        ('{"format": "ferrule results", "version": 1}', "lacks the field 'results'"),
        (TEXT.replace('"version"', '"note": 0, "version"'), "the unknown field 'note'"),
        (TEXT.replace('"version"', '"results": [], "version"'), "the name of an earlier one"),
        (TEXT + TEXT, "line 37: there is more after the end"),
        (TEXT.replace('  "subset"', "<<<<<<< HEAD\n", 1), "line 12: Expecting property name"),
        (TEXT.replace('"subset"', '"winner"', 1), "line 2: the value that starts there has 'winner' twice"),
        (TEXT.replace('"M":2', '"M":' + "9" * 5000), "line 19: the value that starts there holds a number that is too"),
        (TEXT.replace('"M":2', '"M":' + "[" * 200_000), "line 19: it is nested too deeply"),
        (TEXT.encode().replace(b'"M":2', b'"\xff":2'), "line 25: it is not utf-8 text"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_refused(data, words):
    assert words in refusal(data)


def test_no_part_of_a_file_passes_for_the_whole():
    for end in range(len(TEXT.rstrip())):
        refusal(TEXT[:end])


def test_random_damage_is_refused_or_leaves_results_that_can_be_written_again():
    rng, refused = random.Random(0), 0
    for _ in range(1000):
        data, at = bytearray(TEXT.encode()), rng.randrange(len(TEXT))
        data[at : at + rng.randrange(3)] = rng.choice(
            [b"", b'"', b"{", b"]", b",", b"-", b"e999", b"\\", b"\xc3", b"\0"]
        )
        try:
            results = read(bytes(data))
        except FormatError:
            refused += 1
        else:
            assert len(results) == len(json.loads(data)["results"]) and read(exported(results)) == results
    assert 500 < refused < 1000


def test_a_result_that_is_too_large_is_neither_written_nor_read(monkeypatch):
    results = {problem(): History(None, {"{}": Timing("{}", "failed", reason="x" * (1 << 20))})}
    text = exported(results)
    assert read(text) == results
    for module in (exchange, jsonstream):
        monkeypatch.setattr(module, "MAX_VALUE_CHARACTERS", 1 << 20)
    assert "line 2: the value that starts there is over the limit of 1 MiB" in refusal(text)
    with pytest.raises(FormatError, match="matmul for M=1024 float16 is over the limit of 1 MiB"):
        exported(results)


def test_reading_does_not_hold_the_file():
    failure = Timing(to_json({}), "failed", reason="x" * 50_000)
    file = io.BytesIO(exported({problem(size): History(None, {"{}": failure}) for size in range(200)}).encode())
    tracemalloc.start()
    try:
        assert sum(1 for _ in exchange.read("it.json", file)) == 200
        assert tracemalloc.get_traced_memory()[1] < file.tell() / 4
    finally:
        tracemalloc.stop()


def test_the_documented_example_is_what_an_export_gives(pytestconfig):
    example = (
        (pytestconfig.rootpath / "docs/reference/formats.md").read_text().split("```json\n")[1].partition("```")[0]
    )
    assert exported(read(example)) == example
