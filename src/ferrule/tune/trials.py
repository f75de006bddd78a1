"""Runs configs on one call's real arguments, and leaves those as it found them."""

import contextlib
import functools
import hashlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch

from ferrule.compiler.compilation import Compilation
from ferrule.errors import ArgumentError, CompileError, GridError, LaunchError, TuningError, summarize
from ferrule.launch import activity, layers
from ferrule.store.records import Timing
from ferrule.triton_api import STOCK_BENCH, CompilationError, OutOfResources, driver, loading
from ferrule.triton_api.references import belongs_to_triton
from ferrule.tune import timers
from ferrule.tune.call import Call
from ferrule.tune.candidates import Candidate, label, plain
from ferrule.tune.compare import Relation, load_kernels
from ferrule.tune.outputs import Outputs, Reference
from ferrule.tune.snapshots import Allowance

# These count against one config. Any other error in a trial is the caller's to see.
_CONFIG_ERRORS = (OutOfResources, CompilationError, CompileError, GridError, LaunchError)


class Watcher(Protocol):
    def trial(self, config: str) -> contextlib.AbstractContextManager[None]:
        """Encloses a run that is this config's alone."""


def custom_bench(call: Call) -> Callable[..., Any] | None:
    """The user's own `do_bench`, if there is one. Those that Triton supplies need a GPU."""
    tuner = call.tuner
    overridden = not isinstance(getattr(type(tuner), "do_bench", None), functools.cached_property)
    if not overridden and "do_bench" not in vars(tuner) and tuner._do_bench is None:
        return None
    bench: Callable[..., Any] = tuner.do_bench
    if call.device.target is None:
        return None if belongs_to_triton(bench) else bench
    return None if tuner._do_bench is None and bench is driver.active().get_benchmarker() else bench


def has_own_timing(call: Call) -> bool:
    return custom_bench(call) is not None or type(call.tuner)._bench is not STOCK_BENCH


class Trials:
    """A context manager. Entering raises CannotTuneError if the caller's data cannot be protected."""

    def __init__(self, call: Call, witness: Watcher | None, *, verifying: bool) -> None:
        self.call, self._witness, self._verifying = call, witness, verifying
        self.own_timing = has_own_timing(call)
        self._kept: object = None
        self._expected: list[str] = []
        self._timer: timers.Timer | None = None
        self.broken = False

    def __enter__(self) -> "Trials":
        device = self.call.device
        allowance = Allowance(device, 0 if self.own_timing else timers.flush_bytes(device))
        self.outputs = Outputs(self.call, allowance, verifying=self._verifying)
        activity.on_trial.append(threading.get_ident())
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            if not self.broken:
                self.outputs.restore()
        finally:
            activity.on_trial.remove(threading.get_ident())
            self.outputs.release()
            self._timer = None

    @property
    def timer(self) -> timers.Timer:
        if self._timer is None:
            self._timer = timers.make_timer(self.call.device)
        return self._timer

    def prepare(self, candidate: Candidate) -> None:
        """Start its compile."""
        self.call.check_conflicts(candidate.config)
        candidate.prepared = True
        try:
            request = self.call.request(candidate.config)
        except ArgumentError:
            raise
        except Exception as error:  # an invalid option, or a hook that cannot work without data
            if candidate.config.pre_hook is None:
                candidate.drop("failed", summarize(error), error)
            return
        if request:
            candidate.kin = repr((request.specialization, {**request.options, "num_warps": None}))
            candidate.compilation = Compilation(request)

    def load(self, candidate: Candidate) -> None:
        """Finish its compile and load it, or drop it with the reason."""
        compilation = candidate.compilation
        try:
            if compilation and (binary := compilation.finish()):
                loading.load(binary, self.call.device.index)
                candidate.binary = binary
                candidate.launch = self._launch_identity(candidate, binary)
            candidate.loaded, candidate.compilation = True, None
        except Exception as error:
            candidate.drop("aborted" if isinstance(error, CompileError) else "failed", summarize(error), error)

    def _launch_identity(self, candidate: Candidate, binary: Any) -> Any:
        """None if anything but the binary and the grid could tell this config from another."""
        lowered = self.call.lowered(candidate.config)
        if lowered is None or candidate.config.pre_hook or self.call.tuner.user_defined_pre_hook:
            return None
        runtime = [p.name for p in self.call.fn.params if not p.is_constexpr and p.name not in self.call.passed]
        record = {**loading.launch_record(binary), "function": None} if binary.metadata.target.backend == "cuda" else {}
        scalars = [plain(lowered[1].get(name)) for name in runtime]
        return repr((hashlib.sha256(binary.kernel).digest(), record, self.call.grid_of(candidate.config), scalars))

    def _before(self, candidate: Candidate) -> None:
        """Triton's own hook would also clone `restore_value` arguments, which the snapshot covers."""
        hook = self.call.tuner.pre_hook
        self.outputs.zero() if belongs_to_triton(hook) else hook(self.call.seen_by_hooks(candidate.config))

    def _launch(self, candidate: Candidate) -> None:
        call, config = self.call, candidate.config
        if config.pre_hook:
            config.pre_hook(call.seen_by_hooks(config))
        call.launch(config)

    def _after(self, candidate: Candidate, error: BaseException | None = None) -> None:
        if not belongs_to_triton(hook := self.call.tuner.post_hook):
            hook(self.call.seen_by_hooks(candidate.config), exception=error)

    def _run(self, candidate: Candidate, before_undoing: Callable[[], object] = lambda: None) -> None:
        self._before(candidate)
        try:
            self._launch(candidate)
            before_undoing()
        except BaseException as error:  # after Ctrl-C too, the user's hook may be all that undoes the trial
            self._after(candidate, error)
            raise
        self._after(candidate)

    @contextlib.contextmanager
    def _on_trial(self, candidate: Candidate) -> Iterator[None]:
        """Whatever goes wrong inside is put down to this candidate."""
        with self._witness.trial(candidate.text) if self._witness else contextlib.nullcontext():
            try:
                yield
                self.call.device.synchronize()
            except Exception as error:
                self._check_device(candidate)
                if not isinstance(error, _CONFIG_ERRORS):
                    raise
                candidate.drop("failed", summarize(error), error)

    def _check_device(self, candidate: Candidate) -> None:
        try:
            self.call.device.synchronize()
        except Exception as error:
            self.broken = True
            fault = str(error).strip().partition("\n")[0]
            candidate.drop("fatal", f"it broke the device in an earlier process: {fault}")
            raise TuningError(
                f"{self.call.name}: the config {label(candidate.config)} caused a device fault ({fault}), after which "
                "this process cannot use the GPU. Run the program again: that config will be skipped."
            ) from error

    def first_run(self, candidate: Candidate) -> None:
        """Run it alone, so that a fault or a hang is known to be its own. With the user's timer this also times it."""
        with self._on_trial(candidate):
            if self.own_timing:
                self._time_as_told(candidate)
            else:
                self.outputs.reset()
                self._run(candidate)

    def _time_as_told(self, candidate: Candidate) -> None:
        call = self.call

        def run() -> None:
            self.outputs.reset()
            self._run(candidate)

        if type(call.tuner)._bench is not STOCK_BENCH:
            self.outputs.reset()
            answer = call.with_nargs(
                lambda: call.tuner._bench(*call.args, config=candidate.config, **call.run_keywords)
            )
        else:
            answer = call.tuner.do_bench(run, quantiles=(0.5, 0.2, 0.8))
        figures = [float(figure) * 1e3 for figure in (answer if hasattr(answer, "__len__") else [answer])]
        median, low, high = figures if len(figures) == 3 else figures[:1] * 3
        if all(0 <= figure < math.inf for figure in (median, low, high)):
            candidate.timing = Timing(candidate.text, "timed", median, low, high, 1)
        else:
            candidate.drop("failed", f"do_bench gave {answer}")

    def sample(self, order: Sequence[Candidate]) -> list[float]:
        """One figure for each, in this order."""
        pending: list[Candidate] = []

        def reset(candidate: Candidate) -> None:
            while pending:
                self._after(pending.pop())
            self.outputs.reset()
            self._before(candidate)
            pending.append(candidate)

        try:
            figures = self.timer.time(
                [(functools.partial(reset, c), functools.partial(self._launch, c)) for c in order]
            )
        except BaseException as error:
            while pending:
                self._after(pending.pop(), error)
            raise
        self._after(pending.pop())
        return figures

    def _checked_run(self, candidate: Candidate, look: Callable[[], object]) -> None:
        with self._on_trial(candidate):
            candidate.programs = math.prod(self.call.grid_of(candidate.config) or [1])
            self.outputs.mark()
            self._run(candidate, look)

    def compare(self, first: Candidate, second: Candidate) -> dict[str, Relation]:
        """Run both from the same starting data. Empty if one of them fails."""
        relations: dict[str, Relation] = {}
        if self._kept is not first:
            self._checked_run(first, self.outputs.keep)
            self._kept = first
        if first.error is None:
            self._checked_run(second, lambda: relations.update(self.outputs.relate((first.programs, second.programs))))
        return relations

    def against(self, reference: Reference, candidate: Candidate) -> str | None:
        """How a run differs from the user's reference, if it does."""
        if self._kept is not reference:
            self.outputs.mark()  # so that what it leaves alone is expected to be left alone
            self._before(candidate)
            try:
                with torch.no_grad():
                    self._expected = self.outputs.keep_expected(self.call.name, reference(dict(self.call.arguments)))
            finally:
                self._after(candidate)
            self._kept = reference
        found: list[str | None] = []
        self._checked_run(candidate, lambda: found.append(self.outputs.mismatch(self._expected)))
        return found[0] if found else None

    def rehearse(self) -> None:
        """CUDA loads each of torch's kernels on first use, which takes milliseconds. No config runs here."""
        if not self.own_timing:
            self.timer.time([(self.outputs.reset, self.outputs.zero)])
        self.outputs.mark()
        self.outputs.keep()
        self.outputs.restore()
        self.outputs.relate((1, 1))

    def prepare_to_verify(self) -> None:
        """For a moment in which there is nothing else to do."""
        if self.call.device.target and self.outputs.compared:
            load_kernels(self.outputs.compared[0].live.untyped_storage().device)

    def finish(self, winner: Candidate) -> None:
        # Frozen mode explains a compile by how it differs from the binaries in use.
        if winner.binary and (request := self.call.request(winner.config)):
            layers.node_of(self.call.fn, layers.JIT).note(request)
        if not belongs_to_triton(hook := self.call.tuner.pre_hook):
            hook(self.call.seen_by_hooks(winner.config), reset_only=True)
