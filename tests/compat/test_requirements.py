import threading

import pytest
import torch

from ferrule.compat import BackendSupportedError, backend_requirement, supported_compute_capability
from ferrule.errors import SettingError

pytestmark = pytest.mark.usefixtures("standin")


@supported_compute_capability([90, 100])
def cutlass_fits(x, then, backend):
    if len(x) % 2:
        raise ValueError("cutlass needs an even length")
    return True


@supported_compute_capability(cc for cc in (80, 90))
def cudnn_fits(x, **others):
    return len(x) < 100 and others["backend"]


def shortest_last(suitable, x, then, backend):
    return suitable[::-1] if len(x) == 2 else suitable


@backend_requirement(
    {"cutlass": cutlass_fits, "cudnn": cudnn_fits, "unmarked": lambda x, then, backend: True},
    common_check=lambda x, then, backend: x.ndim == 1,
    heuristic_func=shortest_last,
)
def gemm(x, then=None, backend="auto"):
    if then:
        then()
    return gemm.suitable_auto_backends if backend == "auto" else backend


def test_the_queries():
    assert cutlass_fits._supported_ccs == {90, 100} and not cudnn_fits.is_compute_capability_supported(100)
    assert gemm.has_backend_choices() and gemm.has_backend("cudnn") and not gemm.has_backend("auto")
    assert gemm.is_backend_supported("unmarked") and not gemm.is_backend_supported("triton")
    assert [cc for cc in (80, 90, 100, 103, 120) if gemm.is_backend_supported("cutlass", cc)] == [90, 100]
    assert [cc for cc in (75, 80, 90, 100, 103, 120) if gemm.is_compute_capability_supported(cc)] == [80, 90, 100]


def test_auto_leaves_the_ranked_back_ends_for_the_body(standin):
    for _ in range(2):
        assert [gemm(standin.tensor(size)) for size in (4, 2, 3)] == [
            ["cutlass", "cudnn"],
            ["cudnn", "cutlass"],
            ["cudnn"],
        ]
    assert gemm.suitable_auto_backends == ["cudnn"]
    assert gemm(standin.tensor(100), skip_check=True) == ["cutlass"]  # not the previous call's answer


def test_another_call_does_not_change_the_answer(standin):
    def odd():
        assert gemm(standin.tensor(3)) == ["cudnn"]

    def in_a_thread():
        thread = threading.Thread(target=odd)
        thread.start()
        thread.join()

    assert gemm(standin.tensor(4), odd) == gemm(standin.tensor(4), in_a_thread) == ["cutlass", "cudnn"]


def test_refusals_have_reasons(standin):
    standin.capabilities[1] = 10, 3
    assert gemm(standin.tensor(4), None, "cutlass") == "cutlass"
    for tensor, backend, reason in (
        (standin.tensor(3), "cutlass", "needs an even length"),
        (standin.tensor(101), "auto", "cutlass: cutlass needs an even length"),
        (standin.tensor(4, device=1), "cutlass", "for sm_90 or sm_100, not cuda:1"),
        (torch.ones(4), "cudnn", "not cpu"),
        (standin.tensor(4, 4), "cudnn", "common_check refuses"),
        (standin.tensor(4), "unmarked", "for no target"),
        (standin.tensor(4), "triton", "no back end 'triton'"),
    ):
        with pytest.raises(BackendSupportedError, match=reason):
            gemm(tensor, backend=backend)
    assert gemm(torch.ones(3), backend="cutlass", skip_check=True) == "cutlass"


def test_skip_check_refuses_nothing(standin):
    for _ in range(2):
        assert gemm(standin.tensor(101), skip_check=True) == []
        assert gemm(standin.tensor(4), backend="triton", skip_check=True) == "triton"


def test_the_queries_survive_a_decorator_above():
    wrapped = torch.no_grad()(gemm)
    assert wrapped.is_backend_supported("cudnn", 80) and not wrapped.is_compute_capability_supported(75)
    assert wrapped.has_backend_choices() and wrapped.has_backend("cudnn")


def test_a_function_without_back_ends(standin):
    @backend_requirement({}, common_check=supported_compute_capability([90])(lambda x: len(x) > 1))
    def size(x):
        return len(x)

    assert size(standin.tensor(2)) == 2 and size(torch.ones(1), skip_check=True) == 1
    assert size.is_compute_capability_supported(90) and not size.has_backend_choices() and not size.has_backend("size")
    for call in (lambda: size(standin.tensor(1)), lambda: size(torch.ones(2)), lambda: size.is_backend_supported("a")):
        with pytest.raises(ValueError, match=r"size (cannot run this call|has no back ends)"):
            call()


def test_mistakes_are_refused_when_decorating():
    for mistake in (90, [9.0], [True], ["90"], [9]):
        with pytest.raises(TypeError, match=r"such as \[80, 90\]"):
            supported_compute_capability(mistake)
    with pytest.raises(SettingError, match="no parameter named 'backend'"):
        backend_requirement({"cudnn": cudnn_fits})(lambda x: x)
    with pytest.raises(SettingError, match="give a common_check"):
        backend_requirement({})(lambda x: x)
