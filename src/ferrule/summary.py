"""What was routed, what fell back, and why."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Counts:
    """Call counts of one operator: the calls that ferrule ran, and by reason the calls that fell back."""

    routed: int = 0
    fallbacks: Mapping[str, int] = field(default_factory=dict)

    @property
    def fell_back(self) -> int:
        return sum(self.fallbacks.values())

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(self.routed + other.routed, dict(Counter(self.fallbacks) + Counter(other.fallbacks)))


class Summary(dict[str, Counts]):
    """The counts of each operator that was called, by its name. It prints as a table."""

    def __str__(self) -> str:
        if not self:
            return "ferrule: no routed operator was called."
        rows = [("operator", "routed", "fell back", "why")]
        for name, counts in sorted(self.items()):
            reasons = Counter(counts.fallbacks).most_common() or [("", 0)]
            for line, (reason, calls) in enumerate(reasons):
                rows.append(("" if line else name, "" if line else str(counts.routed), str(calls), reason))
        widths = [max(len(row[column]) for row in rows) for column in range(3)]
        return "\n".join(
            f"{name:<{widths[0]}}  {routed:>{widths[1]}}  {calls:>{widths[2]}}  {why}".rstrip()
            for name, routed, calls, why in rows
        )
