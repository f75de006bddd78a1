"""By default a workload is the same whatever the user's data was, and still replays."""

import contextlib
import dataclasses
import os
import random

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import ferrule
from ferrule import attention
from ferrule.hardware.runtime import CPU
from ferrule.store.json_files import FormatError
from ferrule.workloads.decoding import Decoder
from ferrule.workloads.replay import Programs
from ferrule.workloads.tensor_specs import Storages
from ferrule.workloads.workload import Workload
from tests.cli.commands import refuse

from .kernels import Pair, blocks, cover, doubler, gatherer

VOCABULARY = 120


@ferrule.jit
def embed(ids, table, out, n):
    token = tl.load(ids + tl.program_id(0))
    if token >= 0:
        columns = tl.arange(0, 4)
        tl.store(out + tl.program_id(0) * 4 + columns, tl.load(table + token.to(tl.int32) * 4 + columns, columns < 4))


@ferrule.jit
def convert(ids, table, out, n):
    at = tl.arange(0, 16)
    tl.store(out + at, tl.load(ids + at, at < n).to(tl.float32), at < n)


@ferrule.jit
def one_hot(ids, table, out, n):
    token, columns = tl.load(ids + tl.program_id(0)), tl.arange(0, 4)
    for first in range(0, 120, 4):
        if (token >= first) & (token < first + 4):
            tl.store(out + columns, tl.load(table + token), first + columns == token)


@ferrule.jit
def hashed(ids, table, out, n):
    token, at = tl.load(ids + tl.program_id(0)), tl.arange(0, 4)
    tl.store(out + at, 1.0, at < (token & 3))
    while token > 0:
        token = token // 2


@triton.jit
def both(pair, at):
    return tl.load(pair.data + at, at < 0), tl.load(pair.count)


@ferrule.jit
def reuses_a_name(pair, table, out, n):
    at = tl.arange(0, 16)
    value, length = both(pair, at)
    total = tl.load(table + value)
    value = length
    tl.store(out + at, total, at < value)


@ferrule.jit
def described(ids, table, out, n):
    tl.store(out + tl.arange(0, 16), tl.load(table + ids.load([0])))


@ferrule.jit
def switched(ids, table, out, n, AS_LENGTH: tl.constexpr):
    value, at = tl.load(ids), tl.arange(0, 4)
    if AS_LENGTH:
        tl.store(out + at, 0.0, at < value)
    else:
        tl.store(out, tl.load(table + value))


def _padded(ids):
    return torch.cat([ids, ids.new_zeros(16 - len(ids))])


USES = {
    "embedding": lambda ids, *rest: embed[(len(ids),)](ids, *rest),
    "value": lambda ids, *rest: convert[(1,)](ids, *rest),
    "one-hot": lambda ids, *rest: one_hot[(len(ids),)](ids, *rest),
    "hash": lambda ids, *rest: hashed[(len(ids),)](ids, *rest),
    "tuple": lambda ids, *rest: reuses_a_name[(1,)](Pair(ids, torch.tensor([len(ids)])), *rest),
    "descriptor": lambda ids, *rest: described[(1,)](TensorDescriptor.from_tensor(_padded(ids), [16]), *rest),
    "other branch": lambda ids, *rest: switched[(1,)](ids, *rest, False),
}


@pytest.fixture
def record(recording, tmp_path):
    """A function that records one launch to a new file, and gives its text and the arguments of its replay."""

    def record(launch, *args, **options):
        (path := tmp_path / "one.jsonl").unlink(missing_ok=True)
        with recording(path, **options), ferrule.settings(mode="frozen"):
            launch(*args)
        workload = Workload.read(path)
        [variant] = workload.variants.values()
        decoder, memory = Decoder(workload.programs[variant.program]), Storages(variant.storages, CPU)
        return path.read_text(), [decoder.value(value, memory) for value in variant.args]

    return record


@pytest.mark.parametrize(
    ("use", "dtype"),
    [
        *((use, dtype) for use in USES for dtype in (torch.int32, torch.uint8)),
        ("embedding", torch.int64),
        ("value", torch.int16),
    ],
    ids=str,
)
def test_the_file_does_not_depend_on_the_token_ids(record, use, dtype):
    rng, table = random.Random(f"{use} {dtype}"), torch.rand(VOCABULARY, 4)
    for count, distinct in [(1, 1), (12, 12), (12, 5)]:
        texts = set()
        for arrange in (sorted, list):
            ids = rng.sample(range(1, VOCABULARY), distinct)
            ids = torch.tensor(arrange(ids + rng.choices(ids, k=count - distinct)), dtype=dtype)
            text, (stand_ins, *_) = record(USES[use], ids, table, torch.zeros(64), count)
            texts.add(text)
            if use == "embedding":
                assert len(stand_ins.unique()) == distinct and 0 <= stand_ins.min() <= stand_ins.max() < VOCABULARY
        assert len(texts) == 1


@ferrule.jit
def pick(logits, labels, out, classes, first, ignored):
    label = tl.load(labels + tl.program_id(0))
    if (label != ignored) & (label >= first) & (label < first + classes):
        tl.store(out + tl.program_id(0), tl.load(logits + tl.program_id(0) * classes + label - first))


@pytest.mark.parametrize(
    ("labels", "first", "ignored", "expected"),
    [
        ([3, -100, 1, -100], 0, -100, [0, -100, 1, -100]),
        ([-1, 2, -1, 3], 0, -100, [-1, 0, -1, 1]),
        ([-7, 3, 2, -7], 0, -7, [-7, 0, 1, -7]),
        ([3, 2, 1, 0, 9], 0, 9, [0, 1, 2, 3, 9]),
        ([503, 17, 501, 9000], 500, -100, [500, 501, 500, 501]),
        ([-31337, 2], 0, -100, [0, 0]),
    ],
)
def test_stand_ins_are_in_range_and_sentinels_stay_harmless(record, labels, first, ignored, expected):
    arguments = torch.rand(len(labels), 4), torch.tensor(labels), torch.zeros(len(labels)), 4, first, ignored
    assert record(pick[(len(labels),)], *arguments)[1][1].tolist() == expected


@ferrule.jit
def by_prefix_sum(ids, offsets, unused, out):
    start, end = tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1)
    for at in range(start, end):
        tl.store(out + at, tl.load(ids + at))


@ferrule.jit
def by_start_and_length(ids, offsets, lengths, out):
    start, at = tl.load(offsets + tl.program_id(0)), tl.arange(0, 8)
    mask = at < tl.load(lengths + tl.program_id(0))
    tl.store(out + start + at, tl.load(ids + start + at, mask), mask)


@ferrule.jit
def by_while(ids, offsets, unused, out):
    at, end = tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1)
    while at < end:
        tl.store(out + at, tl.load(ids + at))
        at += 1


@ferrule.jit
def by_descriptor(ids, offsets, unused, out):
    start, end = tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1)
    row = tl.make_tensor_descriptor(ids + start, [end - start], [1], [2]).load([0])
    tl.store(out + start + tl.arange(0, 2), row)


@ferrule.jit
def by_while_and_length(ids, offsets, lengths, out):
    at = tl.load(offsets + tl.program_id(0))
    end = at + tl.load(lengths + tl.program_id(0))
    while at < end:
        tl.store(out + at, tl.load(ids + at))
        at = at + 1


@pytest.mark.parametrize("kernel", [by_prefix_sum, by_start_and_length, by_while, by_while_and_length, by_descriptor])
def test_offsets_and_lengths_stay(record, kernel):
    ids, offsets, lengths = torch.arange(900, 912), torch.tensor([0, 4, 6, 12]), torch.tensor([4, 2, 6])
    _, replayed = record(kernel[(3,)], ids, offsets, lengths, torch.zeros(12, dtype=torch.int64))
    assert replayed[0].tolist() == list(range(12)) and replayed[1].tolist() == [0, 4, 6, 12]
    assert kernel is not by_start_and_length or replayed[2].tolist() == [4, 2, 6]


@ferrule.jit
def scheduled(schedule, offsets, out):
    sequence, tile = tl.load(schedule + 2 * tl.program_id(0)), tl.load(schedule + 2 * tl.program_id(0) + 1)
    start, at = tl.load(offsets + sequence), tile * 4 + tl.arange(0, 4)
    tl.store(out + start + at, 1.0, at < tl.load(offsets + sequence + 1) - start)


def test_a_tile_schedule_stays(record):
    schedule = [[0, 0], [0, 1], [0, 2], [1, 0]]
    _, (kept, offsets, _) = record(scheduled[(4,)], torch.tensor(schedule), torch.tensor([0, 9, 12]), torch.zeros(12))
    assert (kept.tolist(), offsets.tolist()) == (schedule, [0, 9, 12])


@ferrule.jit
def packed(lengths, ids, table, out, stride):
    at = tl.arange(0, 4)
    mask = at < tl.load(lengths + tl.program_id(0) * stride)
    tl.store(out + at, tl.load(table + tl.load(ids + tl.program_id(0) * stride + 1 + at, mask, 0)), mask)


def test_lengths_that_share_a_tensor_with_ids_stay_alone(record):
    rows, table = torch.tensor([[3, 71, 72, 73], [2, 81, 82, 83]]), torch.rand(VOCABULARY)
    for lengths in (rows, rows[:, 0]):
        _, (kept, ids, *_) = record(packed[(2,)], lengths, rows, table, torch.zeros(4), 4)
        assert kept.flatten()[:: kept.numel() // 2].tolist() == [3, 2] and ids[:, 1:].max() < 8


@ferrule.jit
def overwrite(out, flags):
    tl.store(out, tl.load(flags).to(out.dtype.element_ty))


@pytest.mark.parametrize(
    ("dtype", "size", "values"),
    [(torch.int64, 1, (0, 31337)), (torch.float32, 1, (0, 0.75)), (torch.bool, 9, (0, 1)), (torch.int32, 9, (7, 8))],
)
def test_the_file_depends_neither_on_an_earlier_result_nor_on_flags(record, dtype, size, values):
    calls = [(torch.full([size], value, dtype=dtype), torch.tensor([bool(value), True])) for value in values]
    assert len({record(overwrite[(1,)], *call)[0] for call in calls}) == 1


@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.float32, 0), (torch.bfloat16, -torch.inf), (torch.int32, -1), (torch.int32, 2**31 - 1)]
)
def test_an_outputs_initial_value_stays(record, dtype, value):
    _, (out, _) = record(overwrite[(1,)], torch.full([9], value, dtype=dtype), torch.ones(1))
    assert out.tolist() == [value] * 9


def replay_of(file):
    workload = Workload.read(file)
    return Programs(workload.programs).replay(list(workload.variants.values())[-1])


@pytest.mark.parametrize(("rows", "collides"), [([9, 3, 7, 5], False), ([9, 3, 9, 5], True)])
def test_a_replay_knows_whether_its_stand_ins_make_stores_collide(recording, file, rows, collides):
    @ferrule.autotune(blocks(2, 4), [])
    @ferrule.jit
    def scatter(x, rows, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + tl.load(rows + at), tl.load(x + at))

    with recording(), ferrule.settings(mode="frozen"):
        scatter[cover](torch.rand(4), torch.tensor(rows), torch.zeros(10), 4)
        assert replay_of(file).lacks_indices() == collides
        gatherer()[cover](torch.rand(10), torch.tensor(rows), torch.zeros(4), 4)
        assert not replay_of(file).lacks_indices()


def test_made_up_floats_have_both_signs_unless_that_would_give_nan(recording, file):
    @ferrule.autotune(blocks(64, 128), [])
    @ferrule.jit
    def mix(x, p, variance, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        value = tl.load(x + at)
        scale = tl.rsqrt(tl.sum(value * value)) * tl.log(tl.sum(tl.exp(value)))
        tl.store(out + at, scale * tl.log(2 * tl.load(p + at)) / tl.load(variance + at).to(tl.float32).sqrt())

    with recording(), ferrule.settings(mode="frozen"):
        mix[cover](*(torch.ones(128) for _ in range(4)), 128)
    call, configs = replay_of(file).call(CPU)
    call.launch(next(iter(configs.values())))
    x, _, _, out, _ = call.args
    assert min((x < 0).sum(), (x > 0).sum()) > 20 and out.isfinite().all()


def test_the_option_keeps_contents_in_children_too(run_python, file):
    source = """
        import multiprocessing, torch
        from tests.workloads.kernels import cover, gatherer

        def work():
            gatherer()[cover](torch.rand(99), torch.tensor([42, 77]), torch.zeros(2), 2)

        if __name__ == "__main__":
            (child := multiprocessing.get_context("spawn").Process(target=work)).start()
            child.join()
    """
    run_python(source, via=["-m", "ferrule", "run", "--record", file, "--record-contents"], FERRULE_MODE="frozen")
    assert replay_of(file).call(CPU)[0].args[1].tolist() == [42, 77]
    assert "only serves --record" in refuse("run", "--record-contents", __file__, status=2)


@contextlib.contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


@pytest.mark.parametrize("mask", [0, 0o277])
def test_the_file_is_its_owners_alone(recording, file, mask):
    with umask(mask), recording():
        assert file.stat().st_mode & 0o777 == 0o600
    file.chmod(0o664)
    with recording():
        assert file.stat().st_mode & 0o777 == 0o600


def test_a_file_that_cannot_be_made_private_gets_nothing(recording, file, monkeypatch, warnings_logged):
    def not_the_owner(*arguments):
        raise PermissionError(1, "Operation not permitted")

    with umask(0), monkeypatch.context() as patch:
        patch.setattr(os, "fchmod", not_the_owner)
        with recording(), ferrule.settings(mode="frozen"):  # a new one is private from its creation
            before = file.read_bytes()
            file.chmod(0o666)
            doubler()[cover](x := torch.ones(3), x, 3)
        with pytest.raises(FormatError, match="private to its owner"), recording():
            pass
    assert file.read_bytes() == before and "go unrecorded" in warnings_logged()[0]


def test_a_file_that_is_no_workload_keeps_its_permissions(recording, file):
    file.write_text("notes")
    file.chmod(0o644)
    with pytest.raises(FormatError), recording():
        pass
    assert file.stat().st_mode & 0o777 == 0o644


@ferrule.jit
def masked_by_its_row(ids, table, out, width):
    token, columns = tl.load(ids + tl.program_id(0)), tl.arange(0, 4)
    at = token * width + columns
    tl.store(out + columns, tl.load(table + at, at < (token + 1) * width))


@ferrule.jit
def loops_over_its_row(ids, table, out, width):
    first = tl.load(ids + tl.program_id(0)).to(tl.int64) * width
    for at in range(first, first + width):
        tl.store(out + at - first, tl.load(table + at))


@ferrule.jit
def walks_its_row(ids, table, out, width):
    at = tl.load(ids + tl.program_id(0)) * width
    end = at + width
    while at < end:
        tl.store(out, tl.load(table + at))
        at += 1


@ferrule.jit
def finds_its_bucket(ids, table, out, width):
    token, bucket = tl.load(ids + tl.program_id(0)), 0
    while (bucket < width) & (tl.load(table + bucket) <= token):
        bucket += 1
    tl.store(out + bucket, 1.0)


@ferrule.jit
def stops_at_a_special_token(ids, table, out, width):
    token, at = tl.load(ids), 0
    while (at < 2) & (token >= width):
        at += 1
        token = tl.load(ids + at)
    tl.store(out + at, 1.0)


@ferrule.jit
def counts_digits(ids, table, out, width):
    token = tl.load(ids + tl.program_id(0))
    while token >= width:
        token //= width
    tl.store(out + tl.program_id(0), token)


@ferrule.jit
def owned_by_one_program(ids, table, out, width):
    token, first = tl.load(ids), tl.program_id(0) * width
    if token < first:
        return
    if token >= first + width:
        return
    tl.store(out + tl.program_id(0), 1.0)


@pytest.mark.parametrize(
    "kernel",
    [
        *(masked_by_its_row, loops_over_its_row, walks_its_row),
        *(finds_its_bucket, stops_at_a_special_token, counts_digits, owned_by_one_program),
    ],
)
def test_an_id_in_a_bound_is_no_length(record, kernel):
    table, secrets = torch.rand(VOCABULARY, 4), ([71, 19, 102], [33, 90, 8])
    assert len({record(kernel[(3,)], torch.tensor(ids), table, torch.zeros(64), 4)[0] for ids in secrets}) == 1


@ferrule.jit
def hinge(scores, labels, out):
    at = tl.arange(0, 4)
    tl.store(out + at, tl.where(tl.load(labels + at) == 1, 1, -1) * tl.load(scores + at))


def test_a_label_of_minus_one_is_no_sentinel(record):
    labels = torch.tensor([[1, -1, -1, 1], [-1, 1, -1, -1]])
    assert len({record(hinge[(1,)], torch.rand(4), each.clone(), torch.zeros(4))[0] for each in labels}) == 1


@ferrule.jit
def gather_where(table, ids, is_real, out):
    at = tl.arange(0, 4)
    tl.store(out + at, tl.load(table + tl.load(ids + at), tl.load(is_real + at)))


def test_padding_that_another_tensor_masks_gets_valid_stand_ins(record):
    ids = torch.tensor([7, 5, -100, -100])
    _, (_, stand_ins, *_) = record(gather_where[(1,)], torch.rand(9), ids, ids >= 0, torch.zeros(4))
    assert stand_ins.tolist() == [0, 1, 0, 1]


@ferrule.jit
def experts(sorted_ids, padded_count, x, out, real_count):
    if tl.program_id(0) * 2 >= tl.load(padded_count):
        return
    token = tl.load(sorted_ids + tl.program_id(0) * 2 + tl.arange(0, 2))
    tl.store(out + token, tl.load(x + token, token < real_count), token < real_count)


def test_a_count_of_the_programs_that_have_work_stays(record):
    arguments = torch.tensor([2, 0, 1, 3, 3, 3]), torch.tensor([4]), torch.rand(3), torch.zeros(3), 3
    _, (stand_ins, count, *_) = record(experts[(3,)], *arguments)
    assert (stand_ins.tolist(), count.item()) == ([0, 1, 2, 3, 3, 3], 4)


def replayed_arguments(file, kernel):
    workload = Workload.read(file)
    [variant] = [each for each in workload.variants.values() if each.kernel == kernel]
    replay, memory = Programs(workload.programs).replay(variant), Storages(variant.storages, CPU)
    values = (Decoder(workload.programs[variant.program]).value(value, memory) for value in variant.args)
    return dict(zip(replay.fn.arg_names, values, strict=False))


def test_attention_keeps_its_schedule_and_no_page_id(recording, tmp_path):
    pages, cache = torch.tensor([55, 35, 24, 41, 17, 60, 33, 48]), torch.zeros(64, 2, 16, 1, 16)
    prefill = attention.BatchPrefillWithPagedKVCacheWrapper(torch.empty(1 << 20, dtype=torch.uint8), backend="triton")
    batch = torch.tensor([0, 5, 8]), torch.tensor([0, 7, 8]), pages, torch.tensor([4, 3])
    prefill.plan(*batch, 1, 1, 16, 16, causal=True, q_data_type=torch.float32, fixed_split_size=4)
    for contents in (False, True):
        with recording(tmp_path / str(contents), contents=contents), ferrule.settings(mode="frozen"):
            prefill.run(torch.zeros(8, 1, 16), cache)
    private, whole = (replayed_arguments(tmp_path / str(contents), "attend") for contents in (False, True))
    at = whole["pages_at"]
    assert private["table"][:at].tolist() == whole["table"][:at].tolist()
    assert private["table"][at : at + 8].tolist() == list(range(8))
    assert not torch.isin(replayed_arguments(tmp_path / "False", "merge_splits")["table"][at:], pages).any()


def test_a_grouped_product_keeps_its_offsets(recording, file):
    with recording(), ferrule.settings(mode="frozen"):
        offsets = torch.tensor([5, 16], dtype=torch.int32)
        ferrule.matmul(torch.rand(16, 32), torch.rand(2, 32, 16), offsets=offsets, backend="portable")
    assert replayed_arguments(file, "multiply")["offsets"].tolist() == [5, 16]


@dataclasses.dataclass
class Arguments:
    sizes: dict
    token: str = "a secret"


class Defaults:
    BLOCK, PASSWORD = 32, "a secret"


ARGUMENTS, STATE = Arguments({"least": 16, "key": "a secret"}), {"calls": 0}


def test_of_a_programs_configuration_only_what_is_read_is_recorded(recording, file):
    options = {"scale": 2, "url": "a secret"}

    def before(arguments, reset_only=False):
        STATE["calls"] = ARGUMENTS.sizes["least"] * options["scale"] + Defaults.BLOCK

    def after(arguments, exception):
        return STATE["calls"], ARGUMENTS.sizes["least"]

    kernel, x = doubler(pre_hook=before, post_hook=after), torch.ones(8)
    with recording(), ferrule.settings(mode="frozen"):
        kernel[cover](x, x, 8)
    [variant] = (workload := Workload.read(file)).variants.values()
    tuner = Programs(workload.programs).replay(variant).call(None)[0].tuner
    tuner.pre_hook({})
    assert tuner.post_hook({}, None) == (64, 16) and "secret" not in file.read_text()
