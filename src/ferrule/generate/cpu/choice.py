"""Chooses between Halide and the interpreter for a call on CPU tensors."""

import dataclasses
from collections.abc import Callable

from ferrule import log
from ferrule.backends.dispatcher import Explanation, dispatch
from ferrule.errors import BackendError, CompileError, LaunchError
from ferrule.generate.cpu import binaries
from ferrule.generate.cpu.jobs import Job
from ferrule.generate.cpu.launches import Launch
from ferrule.generate.cpu.tiling import Style
from ferrule.launch import activity
from ferrule.launch.plans import Recipe
from ferrule.settings import current
from ferrule.triton_api.graphs import UntranslatableError
from ferrule.tune.chooser import is_deterministic

# The interpreter gets through this many elements in some milliseconds.
TINY = 4096
# After so many tiny calls of one operator, it has spent about as long in the interpreter as a compile takes.
PATIENCE = 64


class Patience:
    """Counts the tiny calls that an operator has left to the interpreter."""

    calls = 0

    def lasts(self) -> bool:
        return self.calls < PATIENCE

    def spend(self) -> bool:
        """Whether there was any left."""
        self.calls += 1
        return self.calls <= PATIENCE


@dispatch(rank=lambda names, may_wait: names[::-1] if may_wait else names)
def on_cpu(choice: "Choice", obstacle: str, may_wait: bool, device: str = "cpu") -> Recipe:  # type: ignore[empty-body]
    """The recipe for calls like this one, without allocators."""


@on_cpu.register("halide", targets="cpu", check=lambda obstacle: obstacle)
def _compiled(choice: "Choice", obstacle: str, may_wait: bool, device: str) -> Recipe:
    job = choice.job
    launch: Callable[..., None]
    if current().tune_generated and not job.has_fixed_order and job.elements > TINY:
        from ferrule.generate.cpu.racing import TunedLaunch

        launch = TunedLaunch(job, choice.style.autoscheduler)
    else:
        launch = Launch(job, choice.style)
    activity.listener.launched(job.functions[0], "halide")
    return Recipe(launch, (None,) * len(job.parameters), (), tuple(job.slots), (), job.conditions())


@on_cpu.register("interpreter", targets="cpu")
def _interpreted(choice: "Choice", obstacle: str, may_wait: bool, device: str) -> Recipe:
    recipe = choice.interpreted()
    if may_wait:  # the recipe lapses with the patience
        choice.patience.spend()
        return recipe._replace(conditions=(*recipe.conditions, (choice.patience.spend, True)))
    if choice.job.elements > TINY and not choice.mistake:
        log.warn_once((choice.name, obstacle), f"{choice.name} runs in the slow interpreter, because {obstacle}.")
    return recipe


class Choice:
    """`interpreted` gives the Triton kernel's recipe."""

    def __init__(self, name: str, job: Job, interpreted: Callable[[], Recipe], patience: Patience) -> None:
        self.name, self.job, self.interpreted, self.patience = name, job, interpreted, patience
        self._forced, schedule = current().cpu_backend, current().cpu_schedule
        self.style = Style(autoscheduler="" if schedule == "builtin" or job.has_fixed_order else schedule)
        self.mistake: LaunchError | None = None  # in the function, so that no back end can run it

    def _obstacle(self) -> str:
        """Why Halide cannot run the call, if it cannot."""
        try:
            return binaries.missing_tools() or binaries.known_failure(self.job.passes(Style()).kernels)
        except UntranslatableError as error:
            return f"it has no translation to Halide for {error}"
        except LaunchError as error:
            self.mistake = error
            return str(error)

    def _may_wait(self) -> bool:
        """Whether the call is not worth a compile yet. The back ends round differently, so some may never switch."""
        if self.job.elements > TINY or self.job.has_fixed_order or is_deterministic() or not self.patience.lasts():
            return False
        return not all(map(binaries.is_ready, self.job.passes(self.style).kernels))

    def _facts(self) -> tuple[str, bool]:
        obstacle = "" if self._forced == "interpreter" else self._obstacle()
        return obstacle, self._forced == "auto" and not obstacle and self._may_wait()

    def explain(self) -> Explanation:
        obstacle, may_wait = self._facts()
        found: Explanation = on_cpu.explain(self, obstacle, may_wait, backend=self._forced)
        if may_wait:
            return dataclasses.replace(found, reason=f"since {self.job.elements} elements are not yet worth a compile")
        if self._forced != "auto" and found.backend:
            return dataclasses.replace(found, reason="as the setting cpu_backend asks")
        return dataclasses.replace(found, reason=f"because {obstacle}") if obstacle else found

    def recipe(self) -> Recipe:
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
