"""A tuner's options beyond Triton's. All but `patience` are arguments of `ferrule.autotune`."""

from dataclasses import dataclass, field

from ferrule.tune.buckets import Bucket, function_digest
from ferrule.tune.check_names import check_name
from ferrule.tune.outputs import Reference
from ferrule.tune.policies import Policy, resolve_policy


@dataclass(frozen=True)
class Options:
    buckets: dict[str, Bucket] = field(default_factory=dict)
    policy: Policy = field(default_factory=lambda: resolve_policy("race", ""))
    verify: bool | None = None  # None follows the setting
    reference: Reference | None = None
    # Above 0, the tuner is *patient*: it runs its first config for this many launches, and only then tunes, in the
    # background whatever the mode.
    patience: int = 0
    reference_name: str = field(init=False)

    def __post_init__(self) -> None:
        # Taken once, since a function's closure may change as it runs.
        object.__setattr__(
            self, "reference_name", f"reference {function_digest(self.reference)}" if self.reference else ""
        )

    @property
    def checked(self) -> str:
        return check_name(self.verify, self.reference_name)


def options_of(tuner: object) -> Options:
    """Triton's own tuners have the defaults."""
    return getattr(tuner, "_ferrule_options", None) or Options()
