"""The last stage of every search: the close contenders are timed again, interleaved, until one is left."""

from collections.abc import Sequence

from ferrule.tune.bench import Bench
from ferrule.tune.candidates import Candidate

# For each heat: how far behind the leader a candidate may be, how many may enter, and the samples that each adds.
_HEATS = ((1.5, 24, 3), (1.12, 10, 6), (1.05, 5, 12), (1.025, 3, 24))
# The resolution of CUDA events. A difference this small is no reason to drop a 3 us kernel.
_NOISE_US = 0.5
_HEAT_US = 60_000


def contenders(candidates: Sequence[Candidate], heat: int = 0) -> list[Candidate]:
    margin, places, _ = _HEATS[heat]
    ranked = sorted(candidates, key=lambda candidate: candidate.time)
    return [c for c in ranked[:places] if c.time <= ranked[0].time * margin + _NOISE_US / (heat + 1)]


def race(bench: Bench, entrants: Sequence[Candidate]) -> Candidate:
    """Returns the winner. Earlier timings were brief and taken at different moments, so they are discarded."""
    field = list(entrants)
    for candidate in field:
        candidate.samples = ()
    for heat, (_, _, wanted) in enumerate(_HEATS):
        if heat and len(closer := contenders(field, heat)) == 1:
            break
        field = closer if heat else field
        rounds = min(wanted, int(_HEAT_US / max(sum(candidate.time for candidate in field), 1)))
        if heat and not rounds:  # slow kernels vary little
            break
        for candidate, figures in zip(field, bench.sample(field, max(rounds, 1), careful=True), strict=True):
            candidate.measured(*candidate.samples, *figures)
    return min(field, key=lambda candidate: candidate.time)
