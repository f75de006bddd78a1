"""Which back end a call takes, what `explain` says of it, and the settings that steer it."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import ferrule
from examples import activation
from ferrule.codegen.cpu import backend_choice, machine_code, tile_pass
from ferrule.codegen.cpu.kernel_specs import Schedule
from ferrule.errors import BackendError, FrozenError, LaunchError, SettingError
from tests.codegen.operators import plus
from tests.codegen.rows.operators import close, moments, normed, running_total
from tests.ops.selection import WHOLE, some

LARGE = torch.arange(2.0 * backend_choice.TINY)


@pytest.fixture
def add():
    """One that has planned nothing."""
    return ferrule.pointwise(plus)


def test_a_large_call_takes_halide_and_explain_compiles_nothing(automatic, add, compiles, warnings_logged):
    assert str(add.explain(LARGE, 1)) == "halide: chosen, the first that fits\ninterpreter: fits"
    assert not compiles
    assert torch.equal(add(LARGE, 1), LARGE + 1) and torch.equal(add(LARGE[5:], 2), LARGE[5:] + 2)
    assert len(compiles) == 1 and not warnings_logged()


def test_tiny_calls_wait_for_no_compile_until_it_pays(automatic, add, compiles, monkeypatch):
    monkeypatch.setattr(backend_choice, "PATIENCE", 5)
    x = torch.ones(3)
    assert add.explain(x, x).backend == "interpreter" and "3 elements" in add.explain(x, x).reason
    for _ in range(5):
        assert add(x, x).tolist() == [2] * 3 and not compiles
    assert add(x, x).tolist() == [2] * 3 and len(compiles) == 1
    assert ferrule.pointwise(plus).explain(x, x).backend == "halide"  # the code is there now


def test_in_deterministic_mode_a_result_does_not_depend_on_earlier_calls(automatic, add, compiles):
    with ferrule.settings(mode="deterministic"):
        assert add.explain(torch.ones(3), 1).backend == "halide"


def test_the_setting_forces_either_back_end(add, compiles):
    assert add.explain(torch.ones(3), 1).backend == "halide"
    with ferrule.settings(cpu_backend="interpreter"):
        assert str(add.explain(LARGE, 1)) == "interpreter: chosen, as the setting cpu_backend asks"
        assert torch.equal(add(LARGE, 1), LARGE + 1) and not compiles


@triton.jit
def repeated(x, times):
    for _ in range(times.to(tl.int32)):
        x = x * 2
    return x


@triton.jit
def gamma(x, times):
    return libdevice.tgamma(x * 0 + 3) * x * times


@pytest.mark.versions
@pytest.mark.parametrize(
    ("function", "reason"),
    [(repeated, "a loop whose length is known only at run time in repeated at `for _"), (gamma, "__nv_tgammaf")],
)
def test_what_cannot_be_translated_is_interpreted_with_a_reason(function, reason, warnings_logged):
    operator = ferrule.pointwise(function)
    with pytest.raises(BackendError, match=f"cpu_backend asks for Halide, but .*{reason}"):
        operator(LARGE, 2)
    assert operator.explain(LARGE, 2).backend is None
    with ferrule.settings(cpu_backend="auto"):
        found = operator.explain(LARGE, 2)
        assert found.backend == "interpreter" and reason in found.refusals["halide"]
        assert torch.equal(operator(LARGE, 2), LARGE * 4)
    [warning] = warnings_logged()
    assert reason in warning


@pytest.mark.parametrize("backend", ["auto", "halide"])
def test_a_mistake_in_the_function_is_the_interpreters_error(backend):
    @ferrule.pointwise
    @triton.jit
    def halved(x):
        return x * 0.5

    with ferrule.settings(cpu_backend=backend), pytest.raises(LaunchError, match="returns floats for integers"):
        halved(LARGE.long())


def test_without_the_extra_calls_are_interpreted(run_python, automatic):
    done = run_python(
        """
        import sys
        import torch, ferrule
        from tests.codegen.operators import add

        assert "halide" not in sys.modules
        sys.modules["halide"] = None
        x = torch.ones(5000)
        assert (add(x, x) == 2).all()
        print(add.explain(x, x))
        ferrule.settings(cpu_backend="halide")
        add(x, x)
        """,
        check=False,
    )
    assert "halide: refused, Halide cannot be imported" in done.stdout and "ferrule[cpu]" in done.stdout
    assert "slow interpreter" in done.stderr and "BackendError: plus: the setting cpu_backend" in done.stderr


def test_without_a_c_compiler_only_code_that_is_kept_runs(automatic, add, compiles, monkeypatch):
    add(LARGE, 1)
    machine_code._loaded.clear()
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    assert add.explain(LARGE, 1).backend == "halide"
    assert "no C compiler" in add.explain(LARGE, LARGE).refusals["halide"]
    assert torch.equal(add(LARGE, LARGE), LARGE * 2) and len(compiles) == 1


def test_a_long_compile_ends_at_the_deadline_is_tried_once_and_is_explained(automatic, compiles):
    @ferrule.pointwise
    @triton.jit
    def counted(x):
        for _ in range(210):
            x += 1
        return x

    x = LARGE[: backend_choice.TINY + 2]
    with ferrule.settings(compile_deadline=0.01):
        assert torch.equal(counted(x), x + 210) and torch.equal(counted(x[1:]), x[1:] + 210)
    assert len(compiles) == 1 and "Halide did not finish" in counted.explain(x).refusals["halide"]


def test_frozen_mode_can_forbid_a_compile(add, compiles):
    with ferrule.settings(mode="frozen", on_compile="raise"), pytest.raises(FrozenError, match="plus needs a compile"):
        add(LARGE, 1)


def test_the_target_is_a_setting_and_part_of_the_codes_identity(add, compiles, standin):
    """Halide aborts if it probes the stand-in driver."""
    import halide

    plainest = "-".join(halide.get_host_target().to_string().split("-")[:3])
    add(LARGE.half(), 1)
    with ferrule.settings(cpu_target=plainest):
        assert torch.equal(add(LARGE.half(), 1), LARGE.half() + 1) and len(compiles) == 2
    for target, problem in [
        ("tune_nonsense", "does not know"),
        ("host-cuda", "without cuda"),
        ("wasm-32-wasmrt", "wasm"),
    ]:
        with ferrule.settings(cpu_target=target), pytest.raises(SettingError, match=problem):
            add(LARGE, 1)


@pytest.mark.parametrize("value", ["fast", "builtin beam_size=2", "Adams2019 beam_size", ""])
def test_a_bad_schedule_is_refused(value):
    with pytest.raises(SettingError, match="must be builtin, Adams2019"):
        ferrule.settings(cpu_schedule=value)


@pytest.mark.parametrize("schedule", some(["Adams2019 beam_size=2", "Li2018", "Mullapudi2016 parallelism=2"], 1, "cpu"))
def test_an_autoscheduler_makes_the_kernel(schedule, add, compiles, warnings_logged):
    x, y = torch.randn(300, 500), torch.randn(500)
    with ferrule.settings(cpu_schedule=schedule):
        assert torch.equal(add(x, y), x + y)
        assert compiles[-1].schedule.autoscheduler == schedule and not warnings_logged()
        if WHOLE:
            close(moments(x, dim=1)[0], x.double().var(1))
            close(normed(x, dim=0)[0], x.double() * (x.double().square().mean(0) + 1e-5).rsqrt())
            close(running_total(x, 1), x.double().cumsum(1))
            assert torch.equal(add(z := x.clone(), y, out=z), x + y)


def test_a_tile_that_an_autoschedulers_kernel_refuses_is_still_run(add, warnings_logged, monkeypatch):
    monkeypatch.setattr(tile_pass, "_schedule", lambda style, sides: Schedule(4, style.autoscheduler, (4096, 4096)))
    x, y = torch.randn(3, 100), torch.randn(100)
    with ferrule.settings(cpu_schedule="Adams2019 beam_size=1"):
        assert torch.equal(add(x, y), x + y)
    [warning] = warnings_logged()
    assert "refused a tile" in warning


def test_an_autoscheduler_that_fails_leaves_the_built_in_schedule(add, warnings_logged):
    with ferrule.settings(cpu_schedule="Mullapudi2016 no_such_flag=1"):
        assert torch.equal(add(LARGE, 1), LARGE + 1)
    [warning] = warnings_logged()
    assert "no_such_flag" in warning and "built-in schedule" in warning


def test_schedules_are_raced_once_and_the_winner_is_stored(compiles, monkeypatch, caplog):
    x = torch.zeros(50_000)
    with ferrule.settings(tune_generated=True), caplog.at_level("INFO", "ferrule"):
        ferrule.pointwise(plus)(x, 1, out=x)
        assert (x == 1).all() and x._version == 1  # one call's effect, however many trials ran
        assert "raced" in caplog.text and len({kernel.schedule for kernel in compiles}) == 3

        caplog.clear()
        with ferrule.settings(retune=True):  # forgets the winners that are in memory
            pass
        with ferrule.settings(mode="frozen", on_miss="raise"):
            ferrule.pointwise(plus)(x[:40_000], 1, out=x[:40_000])
            assert x.sum() == 90_000 and "raced" not in caplog.text
            with pytest.raises(FrozenError, match="no stored winner"):
                ferrule.pointwise(plus)(x.double(), 1)


def test_the_example_shows_halide(automatic, capsys):
    activation.main()
    printed = capsys.readouterr().out
    assert "halide: chosen" in printed and "the results agree" in printed
