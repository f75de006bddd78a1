"""Makes tests of general plans independent of the misses that earlier tests have caused."""

from ferrule.op import plan_cache
from ferrule.op.plan_cache import PlanCache


def record_every_miss(monkeypatch):
    def generalize(self, *arguments):
        self._misses.clear()
        with plan_cache.expecting_new_sizes():
            return usual(self, *arguments)

    usual = PlanCache.generalize
    monkeypatch.setattr(PlanCache, "generalize", generalize)
    monkeypatch.setattr(PlanCache, "has", lambda *_: False)  # a key that was planned before counts as new
