"""Chooses between Halide and the interpreter for a call on CPU tensors."""

import dataclasses
import functools
from collections.abc import Callable

from ferrule import log
from ferrule.backends.dispatcher import Explanation, dispatch
from ferrule.codegen.cpu import machine_code
from ferrule.codegen.cpu.execution import CpuLaunch
from ferrule.codegen.cpu.jobs import CpuJob
from ferrule.codegen.cpu.tile_pass import Style
from ferrule.errors import BackendError, CompileError, LaunchError
from ferrule.launch import activity
from ferrule.launch.plans import LaunchPlan, Value
from ferrule.op.definition import Planning
from ferrule.settings import current
from ferrule.symbolic.trace import active
from ferrule.triton_api.graphs import UntranslatableError
from ferrule.tune.selector import is_deterministic

# The interpreter runs this many elements in a few milliseconds.
TINY = 4096
# After this many tiny calls, an operator has spent about as long in the interpreter as a compile takes.
PATIENCE = 64
_profiler = functools.partial(getattr, activity, "profiler")


class Patience:
    """Counts the tiny calls that an operator has left to the interpreter."""

    calls = 0

    def lasts(self) -> bool:
        return self.calls < PATIENCE

    def spend(self) -> bool:
        """Counts one call, and returns whether it was within the allowance."""
        self.calls += 1
        return self.calls <= PATIENCE


@dispatch(rank=lambda names, may_wait: names[::-1] if may_wait else names)
def on_cpu(choice: "Choice", obstacle: str, may_wait: bool, device: str = "cpu") -> Planning:  # type: ignore[empty-body]
    """Returns the function that adds this call's steps to a launch plan."""


@on_cpu.register("halide", targets="cpu", check=lambda obstacle: obstacle)
def _compiled(choice: "Choice", obstacle: str, may_wait: bool, device: str) -> Planning:
    job = choice.job
    launch: Callable[..., None]
    if choice.is_raced():
        from ferrule.codegen.cpu.racing import TunedLaunch

        launch = TunedLaunch(job, choice.style.autoscheduler)
    else:
        launch = CpuLaunch(job, choice.style)

    def add(plan: LaunchPlan, operands: list[Value]) -> None:
        plan.conditions += (*job.conditions(), (_profiler, profiler := _profiler()))
        if isinstance(launch, CpuLaunch) and not profiler:
            launch.add(plan, job.arguments(plan, operands))
        else:
            plan.call(launch, *job.arguments(plan, operands))

    if not active():
        activity.listener.launched(job.functions[0], "halide")
    return add


@on_cpu.register("interpreter", targets="cpu")
def _interpreted(choice: "Choice", obstacle: str, may_wait: bool, device: str) -> Planning:
    def add(plan: LaunchPlan, operands: list[Value]) -> None:
        choice.interpreted(plan, operands)
        if may_wait:  # the plan expires when the patience runs out
            choice.patience.spend()
            plan.conditions.append((choice.patience.spend, True))
        elif choice.job.elements > TINY and not choice.mistake:
            log.warn_once((choice.name, obstacle), f"{choice.name} runs in the slow interpreter, because {obstacle}.")

    return add


class Choice:
    """The choice of back end for one call. `interpreted` adds the Triton kernel's launches to a plan."""

    def __init__(self, name: str, job: CpuJob, interpreted: Planning, patience: Patience) -> None:
        self.name, self.job, self.interpreted, self.patience = name, job, interpreted, patience
        self._forced, schedule = current().cpu_backend, current().cpu_schedule
        self.style = Style(autoscheduler="" if schedule == "builtin" or job.has_fixed_order else schedule)
        self.mistake: LaunchError | None = None  # an error in the user's function, which no back end can run

    def _obstacle(self) -> str:
        """Why Halide cannot run the call, if it cannot."""
        try:
            return machine_code.missing_tools() or machine_code.known_failure(self.job.passes(Style()).kernels)
        except UntranslatableError as error:
            return f"it has no translation to Halide for {error}"
        except LaunchError as error:
            self.mistake = error
            return str(error)

    def _may_wait(self) -> bool:
        """Whether to put off compiling. The back ends round differently, so calls that must repeat never switch."""
        if self.job.elements > TINY or self.job.has_fixed_order or is_deterministic() or not self.patience.lasts():
            return False
        return not all(map(machine_code.is_ready, self.job.passes(self.style).kernels))

    def _facts(self) -> tuple[str, bool]:
        obstacle = "" if self._forced == "interpreter" else self._obstacle()
        return obstacle, self._forced == "auto" and not obstacle and self._may_wait()

    def is_raced(self) -> bool:
        return current().tune_generated and not self.job.has_fixed_order and self.job.elements > TINY

    def generalizes(self) -> bool:
        """Whether Halide runs the call, with steps that take any sizes."""
        return not (any(self._facts()) or self.is_raced() or _profiler())

    def explain(self) -> Explanation:
        obstacle, may_wait = self._facts()
        found: Explanation = on_cpu.explain(self, obstacle, may_wait, backend=self._forced)
        if may_wait:
            return dataclasses.replace(found, reason=f"since {self.job.elements} elements are not yet worth a compile")
        if self._forced != "auto" and found.backend:
            return dataclasses.replace(found, reason="as the setting cpu_backend asks")
        return dataclasses.replace(found, reason=f"because {obstacle}") if obstacle else found

    def planning(self) -> Planning:
        if active():  # a general plan, for a call that Halide has just run. The dispatcher takes no symbols
            return _compiled(self, "", False, "cpu")  # type: ignore[no-any-return]
        obstacle, may_wait = self._facts()
        if not obstacle:
            try:
                return on_cpu(self, obstacle, may_wait, backend=self._forced)  # type: ignore[no-any-return]
            except CompileError as error:
                obstacle = str(error)
        if self._forced == "halide":
            problem = f"{self.name}: the setting cpu_backend asks for Halide, but {obstacle}."
            raise self.mistake or BackendError(f"{problem} With 'auto' it is interpreted.", {"halide": obstacle})
        return on_cpu(self, obstacle, False)  # type: ignore[no-any-return]
