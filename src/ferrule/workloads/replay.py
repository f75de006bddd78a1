"""Rebuilds a recorded variant as live objects: its kernel, its problem in the store, and a call that can be tuned."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ferrule.hardware.runtime import Device
from ferrule.kernel.decorators import autotune, heuristics
from ferrule.launch.arguments import pointers
from ferrule.launch.signature import bind
from ferrule.store.records import Family, Problem
from ferrule.triton_api import Config, JITFunction
from ferrule.triton_api.code import describe
from ferrule.tune.call import Call
from ferrule.tune.tuning_key import family_code, fixes_sizes, timer_name
from ferrule.tune.write_analysis import effects_of_call, parameter_of
from ferrule.workloads.decoding import Decoder
from ferrule.workloads.load_analysis import usage_of
from ferrule.workloads.tensor_specs import Storages
from ferrule.workloads.workload import RecordedConfig, Tuning, Variant

_LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override")


class Hardware(NamedTuple):
    """Devices that agree in all these fields share their results."""

    model: str
    compiler: str
    is_gpu: bool


def _lookup(names: Iterable[str], table: Iterable[tuple[dict[str, Any], Any]]) -> Callable[[dict[str, Any]], Any]:
    """A function that looks up a config's recorded answer by its values for `names`. It replaces a user's function."""
    names = list(names)
    answers = {describe([values.get(name) for name in names]): answer for values, answer in table}
    return lambda given: answers[describe([given.get(name) for name in names])]


def _rules(chosen: list[dict[str, Any]], results: list[dict[str, Any]]) -> dict[str, Any]:
    """Heuristics that return each config's recorded results. The first rule does the look-up for all, since a rule may
    replace one of the config's values."""
    find = _lookup({name for values in chosen for name in values}, zip(chosen, results, strict=True))
    names, found = list(results[0]), dict[str, Any]()

    def rule(name: str, given: dict[str, Any]) -> Any:
        if name == names[0]:
            found.update(find(given))
        return found[name]

    return {name: functools.partial(rule, name) for name in names}


class Replay:
    def __init__(self, variant: Variant, decoder: Decoder) -> None:
        self.variant, self._decoder = variant, decoder

    @functools.cached_property
    def fn(self) -> JITFunction:
        return self._decoder.value({"object": 0})

    @property
    def tuning(self) -> Tuning:
        assert self.variant.tuning
        return self.variant.tuning

    def problem(self, hardware: Hardware) -> Problem:
        tuning = self.tuning
        own = tuning.timer == "own" or (tuning.timer == "triton" and hardware.is_gpu)
        code, timer = family_code(self.fn, tuning.rules), timer_name(own=own, on_gpu=hardware.is_gpu)
        family = Family(self.variant.kernel, code, hardware.model, hardware.compiler, timer)
        return Problem(family, tuning.key, tuning.buckets, tuning.dtypes, tuning.constants)

    def _given(self, memory: Storages) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args = tuple(self._decoder.value(value, memory) for value in self.variant.args)
        return args, self._decoder.mapping(self.variant.kwargs, memory)

    def lowered(self, recorded: RecordedConfig | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments that reach the jit function, with meta tensors."""
        memory = Storages(self.variant.storages, None)
        args, kwargs = self._given(memory)
        changed = {**recorded.values, **recorded.derived, **recorded.descriptors} if recorded else {}
        changed = self._decoder.mapping(changed, memory)
        args = tuple(changed.pop(name, value) for name, value in zip(self.fn.arg_names, args, strict=False))
        return args, {**kwargs, **changed}

    def lacks_indices(self) -> bool:
        """Whether the kernel reads made-up integers that may make its stores collide."""
        memory = Storages(self.variant.storages, None)
        arguments = bind(self.fn, *self._given(memory), partial=True)
        reads = effects_of_call(self.fn, arguments).reads
        read = (value for name, value in pointers(arguments) if parameter_of(name) in reads)
        return any(value is tensor for value in read for tensor in memory.colliding)

    def _positive_storages(self) -> set[int]:
        """The storages that must hold no negative values, which a logarithm or a root would turn into NaN."""
        memory = Storages(self.variant.storages, None)
        positive = usage_of(self.fn, *self._given(memory)).positive
        return {number for tensor, number in memory.made if id(tensor) in positive}

    def is_exact(self, problem: Problem) -> bool:
        return fixes_sizes(problem, self.fn, bind(self.fn, *self.lowered(None), partial=True))

    def _config(self, recorded: RecordedConfig, memory: Storages) -> Config:
        values = self._decoder.mapping(recorded.values, memory)
        options = {name: values.pop(name, None) for name in _LAUNCH_OPTIONS}
        return Config(values, pre_hook=self._decoder.value(recorded.pre_hook), **options)

    def call(self, device: Device | None) -> tuple[Call, dict[str, Config]]:
        """The call, and its configs by their names in the store. Tensors hold made-up data, if there is a device."""
        memory = Storages(self.variant.storages, device, self._positive_storages() if device else ())
        args, kwargs = self._given(memory)
        configs = {recorded.name: self._config(recorded, memory) for recorded in self.tuning.configs}
        derived = [self._decoder.mapping(recorded.derived, memory) for recorded in self.tuning.configs]
        chosen = [config.all_kwargs() for config in configs.values()]
        # A config that leaves a parameter out is told from the others by that parameter's default, or by None.
        defaults = {p.name: p.default for p in self.fn.params if p.has_default}
        passed = {**dict(zip(self.fn.arg_names, args, strict=False)), **kwargs}
        seen = [{**defaults, **passed, **values, **more} for values, more in zip(chosen, derived, strict=True)]
        computed = list(dict.fromkeys(name for more in derived for name in more))
        rules = _rules(chosen, [{name: values.get(name) for name in computed} for values in seen])
        # A grid function sees only parameters.
        parameters = {name for values in (*chosen, *derived) for name in values} & set(self.fn.arg_names)
        grid = _lookup(parameters, zip(seen, (tuple(recorded.grid) for recorded in self.tuning.configs), strict=True))
        options = self._decoder.mapping(self.tuning.options)
        tuner = autotune(list(configs.values()), [], **options)(heuristics(rules)(self.fn) if rules else self.fn)
        return Call(tuner, args, kwargs, grid), configs


class Programs:
    """Builds each of a workload's programs once."""

    def __init__(self, programs: dict[str, list[Any]]) -> None:
        self._decoders = {name: Decoder(objects) for name, objects in programs.items()}

    def replay(self, variant: Variant) -> Replay:
        return Replay(variant, self._decoders[variant.program])
