"""A tuner's in-memory cache of winners, which is mirrored in its public `cache` attribute."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ferrule.triton_api import Config
from ferrule.tune.tuning_key import Key


@dataclass(frozen=True)
class CacheKey:
    model: str
    key: Key
    subset: str = ""


class ConfigCache:
    """Triton's `cache` is not keyed by device, so it shows the first device's winner. An entry that user code writes
    there is a pin, which overrides every device's winner. Deleting an entry there evicts the winners too."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self._winners: dict[CacheKey, Config] = {}
        self._shown: dict[Key, Config] = {}

    def pinned(self, key: Key) -> Config | None:
        if key not in self._cache:
            return None
        config = self._cache[key]
        return None if config is self._shown.get(key) else config

    def has_pins(self) -> bool:
        return len(self._cache) > len(self._shown)

    def winner(self, cache_key: CacheKey) -> Config | None:
        if cache_key.key in self._shown and cache_key.key not in self._cache:
            self._shown.pop(cache_key.key, None)
            self._winners = {
                other: config for other, config in self._winners.copy().items() if other.key != cache_key.key
            }
        return self._winners.get(cache_key)

    def keep(self, cache_key: CacheKey, config: Config) -> None:
        if cache_key.key not in self._cache:
            self._shown[cache_key.key] = config
            self._cache[cache_key.key] = config
        self._winners[cache_key] = config

    def forget(self, unwanted: Callable[[CacheKey, Config], bool]) -> None:
        gone = {cache_key: config for cache_key, config in self._winners.copy().items() if unwanted(cache_key, config)}
        self._winners = {
            cache_key: config for cache_key, config in self._winners.copy().items() if cache_key not in gone
        }
        for cache_key, config in gone.items():
            if self._shown.get(cache_key.key) is config and self.pinned(cache_key.key) is None:
                self._shown.pop(cache_key.key, None)
                self._cache.pop(cache_key.key, None)

    def withdraw(self) -> None:
        for key in self._shown:
            if key in self._cache and self.pinned(key) is None:
                del self._cache[key]
