"""Runs configs on private copies of one call's arguments."""

import contextlib
import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from ferrule.compiler.compilation import Compilation
from ferrule.errors import ArgumentError, CompileError, GridError, LaunchError, TuningError, summarize
from ferrule.hardware.runtime import Device
from ferrule.launch import layers
from ferrule.launch.arguments import pointers
from ferrule.launch.signature import bind
from ferrule.store.records import Timing
from ferrule.store.transient import is_transient_error
from ferrule.triton_api import STOCK_BENCH, CompilationError, Config, OutOfResources, binary_loader, driver
from ferrule.triton_api.references import belongs_to_triton
from ferrule.tune import timers
from ferrule.tune.call import Call
from ferrule.tune.candidates import Candidate, label, plain
from ferrule.tune.compare import Relation, load_kernels
from ferrule.tune.isolation import CopyOnWrite, check_hook, on_trial
from ferrule.tune.outputs import Outputs, Reference
from ferrule.tune.scratch import OUT_OF_MEMORY, CannotTuneError, MemoryBudget

# These errors drop one config. Any other error in a trial reaches the caller.
_CONFIG_ERRORS = (OutOfResources, CompilationError, CompileError, GridError, LaunchError)


class TrialWatcher(Protocol):
    def trial(self, config: str) -> contextlib.AbstractContextManager[None]:
        """Wraps a run of this config alone."""


def custom_bench(call: Call) -> Callable[..., Any] | None:
    """The user's `do_bench`, if there is one. Triton's benchmarkers need a GPU, so they are ignored on the CPU."""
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


def check_device(device: Device, candidate: Candidate, owner: str, kind: str, shown: str) -> None:
    """After an error in a trial: if the device has faulted, blames the candidate and raises."""
    try:
        device.synchronize()
    except Exception as error:
        if is_transient_error(error):
            raise
        fault = str(error).strip().partition("\n")[0]
        candidate.drop("fatal", f"it broke the device in an earlier process: {fault}")
        raise TuningError(
            f"{owner}: the {kind} {shown} caused a device fault ({fault}), after which this process cannot use the "
            f"GPU. Run the program again: that {kind} will be skipped."
        ) from error


class Trials:
    """A context manager for trials of the configs. It raises CannotTuneError, on entry or later, if a trial would write
    the caller's memory."""

    def __init__(self, call: Call, configs: Iterable[Config], watcher: TrialWatcher | None, *, verifying: bool) -> None:
        self.call, self._configs, self._watcher, self._verifying = call, configs, watcher, verifying
        self.own_timing = has_own_timing(call)
        self._kept: object = None
        self._expected: list[str] = []
        self._timer: timers.Timer | None = None
        self._writes_checked: set[Candidate | None] = set()
        self.broken = False

    def __enter__(self) -> "Trials":
        call, tuner = self.call, self.call.tuner
        hooks = {id(hook): hook for hook in (tuner.pre_hook, tuner.post_hook) if not belongs_to_triton(hook)}
        hooks |= {id(config.pre_hook): config.pre_hook for config in self._configs if config.pre_hook}
        for hook in hooks.values():
            check_hook(hook)
        with contextlib.ExitStack() as stack:
            stack.enter_context(on_trial())
            budget = MemoryBudget(call.device, 0 if self.own_timing else timers.flush_bytes(call.device))
            # Hooks and unknown layers are ordinary Python, which can write any argument.
            self._hooked = bool(hooks) or not call.is_transparent
            self.outputs = Outputs(call, budget, hooked=self._hooked, verifying=self._verifying)
            stack.callback(self._release)
            self._hooks = CopyOnWrite(self.outputs.scratch)
            self._private = call.with_tensors(self.outputs.scratch.private)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def _release(self) -> None:
        self._timer, self._private = None, self.call
        self.outputs.release()

    @property
    def timer(self) -> timers.Timer:
        if self._timer is None:
            self._timer = timers.make_timer(self.call.device)
        return self._timer

    def prepare(self, candidate: Candidate) -> None:
        """Start the candidate's compile."""
        self.call.check_conflicts(candidate.config)
        candidate.prepared = True
        try:
            request = self.call.request(candidate.config)
        except ArgumentError:
            raise
        except Exception as error:  # such as an invalid option
            return candidate.drop("failed", summarize(error), error)
        if request:
            candidate.warp_free_key = repr((request.specialization, {**request.options, "num_warps": None}))
            candidate.compilation = Compilation(request)
        return None

    def load(self, candidate: Candidate) -> None:
        """Finish the candidate's compile and load the binary, or drop the candidate with the reason."""
        compilation = candidate.compilation
        try:
            if compilation and (binary := compilation.finish()):
                binary_loader.load(binary, self.call.device.index)
                candidate.binary = binary
                candidate.launch = self._launch_identity(candidate, binary)
            candidate.loaded, candidate.compilation = True, None
        except Exception as error:
            candidate.drop("aborted" if isinstance(error, CompileError) else "failed", summarize(error), error)

    def _launch_identity(self, candidate: Candidate, binary: Any) -> Any:
        """Equal for configs with the same binary, grid and scalars. None if a hook could make them differ."""
        lowered = self.call.lowered(candidate.config)
        if lowered is None or candidate.config.pre_hook or self.call.tuner.user_defined_pre_hook:
            return None
        runtime = [p.name for p in self.call.fn.params if not p.is_constexpr and p.name not in self.call.passed]
        record = (
            {**binary_loader.launch_record(binary), "function": None}
            if binary.metadata.target.backend == "cuda"
            else {}
        )
        scalars = [plain(lowered[1].get(name)) for name in runtime]
        grid = self.call.grid_of(candidate.config)
        return grid and repr((hashlib.sha256(binary.kernel).digest(), record, grid, scalars))

    def _hook(self, hook: Callable[..., Any], candidate: Candidate, **keywords: Any) -> None:
        self._hooks.run(hook, self._private.seen_by_hooks(candidate.config), **keywords)

    def _before(self, candidate: Candidate) -> None:
        """Run the tuner's pre-hook. Triton's default hook is replaced, since it would clone the copies again."""
        if self._hooked and self.call.descriptors:  # the last run's hook may have changed them
            self._private = self.call.with_tensors(self.outputs.scratch.private)
        hook = self.call.tuner.pre_hook
        self.outputs.zero() if belongs_to_triton(hook) else self._hook(hook, candidate)

    def _configure(self, candidate: Candidate) -> None:
        """Run the config's hook. The first time, check that the kernel would write only to scratch."""
        call, config = self._private, candidate.config
        try:
            if config.pre_hook:
                self._hook(config.pre_hook, candidate)
        except (CannotTuneError, *OUT_OF_MEMORY, *_CONFIG_ERRORS):
            raise
        except Exception as error:  # if it fails on the caller's tensors too, the launch reports that
            raise CannotTuneError(f"a config's hook fails on copies of the arguments ({summarize(error)})") from None
        if candidate in self._writes_checked:
            return
        # Configs that add only numbers to the caller's arguments share one check.
        is_plain = not config.pre_hook and call.tuner.fn is call.fn and not any(pointers(config.kwargs))
        if (checked := None if is_plain else candidate) not in self._writes_checked:
            lowered = self._hooks.run(call.lowered, config, hooked=True) or (call.args, call.kwargs)
            self.outputs.check_private(bind(call.fn, *lowered, partial=True), self._hooks.has_made)
            self._writes_checked.add(checked)
        self._writes_checked.add(candidate)

    def _launch(self, candidate: Candidate) -> None:
        self._configure(candidate)
        self._hooks.run(self._private.launch, candidate.config)  # which calls the grid function and heuristics

    def _after(self, candidate: Candidate, error: BaseException | None = None) -> None:
        if not belongs_to_triton(hook := self.call.tuner.post_hook):
            self._hook(hook, candidate, exception=error)

    def _run(self, candidate: Candidate, before_undoing: Callable[[], object] = lambda: None) -> None:
        self._before(candidate)
        try:
            self._launch(candidate)
            before_undoing()
        except BaseException as error:  # after Ctrl-C too, since the user's hooks come in pairs
            self._after(candidate, error)
            raise
        self._after(candidate)

    @contextlib.contextmanager
    def _on_trial(self, candidate: Candidate) -> Iterator[None]:
        """Blames this candidate for any error, fault or hang inside the block."""
        with self._watcher.trial(candidate.text) if self._watcher else contextlib.nullcontext():
            try:
                yield
                self.call.device.synchronize()
            except Exception as error:
                self._check_device(candidate)
                if not isinstance(error, _CONFIG_ERRORS):
                    raise
                candidate.drop("failed", summarize(error), error)

    def _check_device(self, candidate: Candidate) -> None:
        self.broken = True
        check_device(self.call.device, candidate, self.call.name, "config", label(candidate.config))
        self.broken = False

    def first_run(self, candidate: Candidate) -> None:
        """Run the candidate alone, so that a fault or a hang can be attributed. A user's `do_bench` also times it."""
        with self._on_trial(candidate):
            if self.own_timing:
                self._time_with_users_bench(candidate)
            else:
                self.outputs.reset()
                self._run(candidate)

    def _time_with_users_bench(self, candidate: Candidate) -> None:
        call = self.call

        def run() -> None:
            self.outputs.reset()
            self._run(candidate)

        if type(call.tuner)._bench is not STOCK_BENCH:
            self.outputs.reset()
            self._configure(candidate)
            own = self._private
            bench = functools.partial(call.tuner._bench, *own.args, config=candidate.config, **own.run_keywords)
            answer = own.with_nargs(functools.partial(self._hooks.run, bench) if self._hooked else bench)
        else:
            answer = call.tuner.do_bench(run, quantiles=(0.5, 0.2, 0.8))
        figures = [float(figure) * 1e3 for figure in (answer if hasattr(answer, "__len__") else [answer])]
        median, low, high = figures if len(figures) == 3 else figures[:1] * 3
        if all(0 <= figure < math.inf for figure in (median, low, high)):
            candidate.timing = Timing(candidate.text, "timed", median, low, high, 1)
        else:
            candidate.drop("failed", f"do_bench gave {answer}")

    def sample(self, order: Sequence[Candidate]) -> list[float]:
        """One timing for each candidate, in this order."""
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
        def before_undoing() -> None:
            candidate.grid = self._hooks.run(self._private.grid_of, candidate.config, hooked=True) or candidate.grid
            look()

        with self._on_trial(candidate):
            self.outputs.mark()
            self._run(candidate, before_undoing)

    def compare(self, first: Candidate, second: Candidate) -> dict[str, Relation]:
        """Run both candidates from the same data and compare their outputs. Empty if either fails."""
        relations: dict[str, Relation] = {}
        if self._kept is not first:
            self._checked_run(first, self.outputs.keep)
            self._kept = first
        if first.error is None:
            self._checked_run(second, lambda: relations.update(self.outputs.relate((first.grid, second.grid))))
        return relations

    def against(self, reference: Reference, candidate: Candidate) -> str | None:
        """How a run differs from the user's reference, if it does."""
        if self._kept is not reference:
            self.outputs.mark()  # so that elements that the reference skips must stay unwritten
            self._before(candidate)
            try:
                self._expected = self.outputs.keep_expected(self.call.name, reference(dict(self._private.arguments)))
            finally:
                self._after(candidate)
            self._kept = reference
        found: list[str | None] = []
        self._checked_run(candidate, lambda: found.append(self.outputs.mismatch(self._expected)))
        return found[0] if found else None

    def rehearse(self) -> None:
        """Preload the torch kernels that trials use, which CUDA takes milliseconds to load. No config runs."""
        if not self.own_timing:
            self.timer.time([(self.outputs.reset, self.outputs.zero)])
        self.outputs.mark()
        self.outputs.keep()
        self.outputs.relate(((1,), (1,)))

    def prepare_to_verify(self) -> None:
        """Preload the comparison kernels while the search waits for the compiler."""
        if self.call.device.target and self.outputs.compared:
            load_kernels(self.outputs.compared[0].live.untyped_storage().device)

    def finish(self, winner: Candidate) -> None:
        # Frozen mode explains a compile by how it differs from the binaries in use.
        if winner.binary and (request := self.call.request(winner.config)):
            layers.node_of(self.call.fn, layers.JIT).note(request)
        if not belongs_to_triton(hook := self.call.tuner.pre_hook):
            self._hook(hook, winner, reset_only=True)
