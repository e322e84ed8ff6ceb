"""What fused optimizers share: options, plans, GradScaler, clipping and checkpoints."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar, NamedTuple, get_args

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.weak import WeakIdKeyDictionary

from hwoptim import checkpoints, clipping, layout, release, shards
from hwoptim.formats import INT8
from hwoptim.kernels import GroupTensors, Scalar, group_key
from hwoptim.offload import OffloadPlan
from hwoptim.plan import FusedPlan, PlainPlan, is_capturing, require_replayable
from hwoptim.rules import STOCHASTIC, Rule, WeightUpdate
from hwoptim.state import CODED_DTYPES, STATE_DTYPES, Fp16Warning, StateSpec, convert_slots
from hwoptim.stepping import Group, SteppingOptimizer, checked_seed, frames_in, require_choice

AnyPlan = PlainPlan | OffloadPlan | shards.ShardedPlan

# The options that every fused optimizer has beyond torch's.
_OPTIONS: Group = {
    "state_dtype": None,
    "weight_update": None,
    "seed": None,
    "max_grad_norm": None,
    "offload": False,
    "release_gradients": False,
}
# In the groups of an optimizer that was built anew, and so in its checkpoints.
_SEED_KEY = "seed_from_weights"
# By parameter, the sum of its bits as the first optimizer found them.
_FIRST_SUMS = WeakIdKeyDictionary()


class _Checked(NamedTuple):
    """A group's options, checked and worked out. Only a change to `given` repeats that."""

    given: list[Any]
    spec: StateSpec
    keys: list[str]
    counts: dict[Tensor, Any] | None
    noise_key: int
    sign: float
    max_grad_norm: float | None


class _Ready(NamedTuple):
    """One group's step, which nothing can refuse any more."""

    plan: AnyPlan
    tensors: GroupTensors
    options: _Checked
    settings: tuple[Scalar, ...]


class FusedOptimizer(SteppingOptimizer):
    """The base of the dense rules. A subclass names its row of `hwoptim.rules`."""

    _rule: ClassVar[Rule]
    # Options that torch lacks. A group holds one only if it differs from its default here, so
    # that tools which match checkpoints key by key, as torch.distributed's do, see torch's keys.
    _extra_defaults: ClassVar[Group] = _OPTIONS

    _shards: clipping.Shards | None = None
    _template: checkpoints.Template | None = None

    def _take_options(self, arguments: Group) -> Group:
        """Begin a constructor, from its `locals()`. Returns the arguments that are torch's."""
        self._forget_plans()
        extras = self._extra_defaults
        self._chosen = {k: v for k, v in arguments.items() if k in extras and v != extras[k]}
        self._shards = clipping.shards_of_the_caller()
        return {k: v for k, v in arguments.items() if k not in {*extras, "self", "__class__"}}

    def _forget_plans(self) -> None:
        # By the group, and by the place in it of a parameter that is stepped alone.
        self._plans: dict[tuple[int, int | None], AnyPlan] = {}
        self._checked: dict[int, _Checked] = {}
        self._unsaved_counts: defaultdict[Tensor, Any] = defaultdict(dict)
        self._release: release.Hooks = vars(self).get("_release") or release.Hooks()
        self._agreement: clipping.Agreement = vars(self).get("_agreement", clipping.Agreement())
        self._fp16_warning: Fp16Warning = vars(self).get("_fp16_warning", Fp16Warning())
        switches = (slot.only_with for slot in self._rule.slots if slot.only_with)
        self._option_names = *self._extra_defaults, "maximize", "capturable", *switches

    def _asks_to_unscale(self) -> bool:
        def asks(group: Group) -> bool:
            given = {n for n, usual in _OPTIONS.items() if self._option(group, n) != usual}
            if self._option(group, "weight_update") == "nearest":
                # These ask for torch's bits, and so for its ways.
                given -= {"weight_update", "state_dtype"}
            return bool(given or group.get("capturable"))

        return bool(self.defaults.get("fused")) or any(map(asks, self.param_groups))

    def _option(self, group: Group, name: str) -> Any:
        return group.get(name, self.defaults.get(name, self._extra_defaults[name]))

    def _settings(self, group: Group) -> tuple[Scalar, ...]:
        """Read the settings of the group's rule, in the order of its row."""
        raise NotImplementedError

    def _check_options(self, group: Group) -> None:
        option = partial(self._option, group)
        require_choice("state_dtype", option("state_dtype"), STATE_DTYPES)
        require_choice("weight_update", option("weight_update"), (*get_args(WeightUpdate), None))
        checked_seed(option("seed"))
        limit = option("max_grad_norm")
        if limit is not None and not (isinstance(limit, int | float) and limit > 0):
            raise ValueError(f"Invalid max_grad_norm {limit!r}: use a number above 0, or None")
        if option("offload") and option("weight_update") not in (None, "nearest", "master"):
            raise ValueError("offload=True always keeps master weights: leave weight_update out")
        if option("offload") and option("state_dtype") == INT8.name:
            raise ValueError("offload=True cannot keep 8-bit state: leave one of the two out")

    def _rule_of(self, group: Group) -> Rule:
        return self._rule

    def _plan_kind(self, spec: StateSpec, *, recorded: bool) -> Any:
        return OffloadPlan if spec.offload else PlainPlan if recorded else FusedPlan

    def _spec(self, group: Group) -> StateSpec:
        rule, offload = self._rule_of(group), bool(self._option(group, "offload"))
        dtype, how = self._option(group, "state_dtype"), self._option(group, "weight_update")
        # Stochastic rounding draws by the step count, so a resumed run needs it too.
        draws = how in STOCHASTIC or dtype == INT8.name
        return StateSpec(
            rule,
            rule.slot_keys(group),
            dtype,
            "master" if offload else how or "stochastic",
            rule.counts_steps or draws or self._draws_by_default(group, group["params"]),
            offload,
            bool(group.get("capturable")),
            self._fp16_warning,
        )

    def _draws_by_default(self, group: Group, params: list[Tensor]) -> bool:
        if self._option(group, "weight_update") or self._option(group, "offload"):
            return False
        dtype = self._option(group, "state_dtype")
        return dtype in layout.NARROW_DTYPES or any(map(layout.is_narrow, params))

    def add_param_group(self, param_group: Group) -> None:
        # torch's constructor makes `defaults` from its own arguments, and then comes here.
        self.defaults.update(vars(self).pop("_chosen", {}))
        if isinstance(param_group, dict):
            self._check_options(param_group)
        super().add_param_group(param_group)
        try:
            self._check_params(self.param_groups[-1])
            release.take_over(self.param_groups[-1]["params"])
            self._watch_gradients(self.param_groups[-1])
        except ValueError:
            self.param_groups.pop()
            raise

    def _check_params(self, group: Group) -> None:
        """Raise a ValueError if the rule cannot step one of a new group's parameters."""

    def _watch_gradients(self, *changed: Group) -> None:
        if self._release.are_set or any(self._option(g, "release_gradients") for g in changed):
            self._release.watch(self)

    def _step_one(self, index: int, place: int) -> None:
        """Step the parameter at this place in this group, and no other."""
        ready = self._get_ready(index, self.param_groups[index], unscale=False, place=place)
        common = 0.0, 1.0, ready.options.noise_key, ready.options.sign
        ready.plan.run(ready.tensors, (*common, *ready.settings))

    def _numbers_of(self, index: int) -> tuple[Scalar, ...]:
        """All that a step of this group would now compute with."""
        group = self.param_groups[index]
        return bool(group.get("maximize")), *self._settings(group)

    def _step_groups(self) -> None:
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if self._release.are_set:
            self._release.end_step(self._numbers_of, is_scaled=found_inf is not None)
            self._release.watch(self)
        # All are checked before any moves, so that an error leaves the model as it was.
        steps, clips = [], False
        for index, group in enumerate(self.param_groups):
            steps.append(self._get_ready(index, group, unscale=grad_scale is not None))
            clips |= steps[-1].options.max_grad_norm is not None
        found_inf = 0.0 if found_inf is None else found_inf
        grad_scale = 1.0 if grad_scale is None else grad_scale
        norm = self._grad_norm(steps, grad_scale) if clips else None
        for plan, tensors, checked, settings in steps:
            factor: Scalar = checked.sign
            if norm is not None and checked.max_grad_norm is not None:
                factor = factor * clipping.clip_factor(norm, checked.max_grad_norm)
            plan.run(tensors, (found_inf, grad_scale, checked.noise_key, factor, *settings))

    def _get_ready(
        self, index: int, group: Group, *, unscale: bool, place: int | None = None
    ) -> _Ready:
        given = [*map(group.get, self._option_names), *map(self.defaults.get, self._extra_defaults)]
        checked = self._checked.get(index)
        if checked is None or checked.given != given:
            checked = self._checked[index] = self._check(index, group, given)
        settings, spec = self._settings(group), checked.spec
        params = group["params"] if place is None else [group["params"][place]]
        tensors = GroupTensors(
            params if isinstance(params, list) else list(params),
            self.state,
            self.state if checked.counts is None else checked.counts,
            checked.keys,
            () if place is None else (place,),
        )

        # Nothing that records torch's operations sees a write through a raw address.
        traced = torch._C._len_torch_dispatch_stack() or forward_ad._current_level >= 0
        recorded = traced or torch.is_grad_enabled()
        if spec.offload and recorded:
            raise RuntimeError("An offloaded step cannot be traced or differentiated")
        kind = self._plan_kind(spec, recorded=bool(recorded))
        plan = self._plans.get((index, place))
        if plan is None or plan.made_for != (kind, spec, unscale, len(tensors.params)):
            plan = shards.plan_for(kind, spec, tensors, unscale=unscale)
        if is_capturing():
            require_replayable(spec, tensors, settings)
            if not plan.can_be_captured(tensors):
                kind = self._plan_kind(spec, recorded=True)
                plan = shards.plan_for(kind, spec, tensors, unscale=unscale)
        self._plans[index, place] = plan
        plan.check(tensors)
        may_be_cast = not spec.saves_count and plan.has_prepared_state
        if may_be_cast and self._draws_by_default(group, tensors.params):
            del self._checked[index]
            return self._get_ready(index, group, unscale=unscale, place=place)
        return _Ready(plan, tensors, checked, settings)

    def _check(self, index: int, group: Group, given: list[Any]) -> _Checked:
        self._check_options(group)
        self._check_params(group)
        self._watch_gradients(group)
        spec = self._spec(group)
        seed = self._option(group, "seed")
        is_new = not any(p in self.state or p in self._unsaved_counts for p in group["params"])
        if is_new and seed is None and self._draws_by_default(group, group["params"]):
            _seed_from_weights(group)
        for param in group["params"] if spec.saves_count else ():
            if count := self._unsaved_counts.pop(param, None):
                self.state[param].update(count)
        return _Checked(
            given,
            spec,
            [*spec.keys, "step"],
            None if spec.saves_count else self._unsaved_counts,
            group_key(group.get(_SEED_KEY, 0) if seed is None else seed, index),
            -1.0 if group.get("maximize") else 1.0,
            self._option(group, "max_grad_norm"),
        )

    def _grad_norm(self, steps: list[_Ready], grad_scale: Scalar) -> Tensor:
        is_in_doubt = not self._agreement.is_shown and clipping.has_other_ranks()
        if is_in_doubt:
            clipping.require_whole_gradients(self.param_groups)
        squares = (
            part for step in steps for part in step.plan.grad_squares(step.tensors, grad_scale)
        )
        norm = clipping.total_norm(squares, self._shards)
        if is_in_doubt and not is_capturing():
            self._agreement.check(float(norm.detach()))
        return norm

    def state_dict(self) -> dict[str, Any]:
        def note_dtypes(_: Any, checkpoint: dict[str, Any]) -> None:
            checkpoint["param_groups"] = [
                checkpoints.saved_group(saved, has_other_dtypes=self._has_other_dtypes(group))
                for saved, group in zip(checkpoint["param_groups"], self.param_groups, strict=True)
            ]
            states = {k: checkpoints.saved_state(s) for k, s in checkpoint["state"].items()}
            for key in self._skipped_at_their_first_step(checkpoint["param_groups"]):
                states.pop(key, None)
            checkpoint["state"] = checkpoints.marked(states, counts_steps=self._rule.counts_steps)
            if not checkpoints.Template.is_being_loaded():
                self._template = checkpoints.Template(checkpoint)

        with self.register_state_dict_post_hook(note_dtypes, prepend=True):
            return super().state_dict()

    def _skipped_at_their_first_step(self, saved_groups: list[Group]) -> Iterator[int]:
        """Find their keys. Saved without a count, zeroed momentum would pass for one begun."""
        for saved, group in zip(saved_groups, self.param_groups, strict=True):
            pairs = zip(saved["params"], group["params"], strict=True)
            for key, param in pairs if group.get("dampening") else ():
                if self._unsaved_counts.get(param, {}).get("step") == 0:
                    yield key

    def torch_state_dict(self) -> dict[str, Any]:
        """`state_dict`, with fp32 moments in the place of 8-bit ones, so that torch can load it."""
        return checkpoints.for_torch(self.state_dict())

    def _has_other_dtypes(self, group: Group) -> bool:
        spec = self._spec(group)
        # One parameter stands for all whose dtypes are alike.
        kinds = {
            (key, value.dtype, param.dtype): param
            for param in group["params"]
            for key, value in self.state.get(param, {}).items()
            if key in spec.slots and isinstance(value, Tensor)
        }
        return any(dtype != spec.dtype_of(key, param) for (key, dtype, _), param in kinds.items())

    def _intercept(self, groups: list[Group], states: Group) -> Iterator[Callable[[], None]]:
        for index, group in enumerate(self.param_groups[: len(groups)]):
            chosen = {key: group[key] for key in self._extra_defaults if key in group}
            merged, as_saved = checkpoints.loaded_group(groups[index], chosen)
            groups[index] = merged
            self._check_options(merged)
            spec = self._spec(merged | {"params": group["params"]})
            pairs = zip(group["params"], merged["params"], strict=False)
            saved = [(param, key) for param, key in pairs if key in states]
            if self._template:
                given = [states[key] for _, key in saved]
                self._template.require_filled(index, merged, given, spec.rule)
            for param, key in saved:
                states[key] = state = checkpoints.loaded_state(states[key], param, spec.keys)
                for name in dict.fromkeys([*spec.keys, *CODED_DTYPES]):
                    if state.get(name) is not None:
                        yield partial(self._restore, param, spec, name, state.pop(name), as_saved)
        release.refuse_conflicts(groups, self._option)

    def _restore(
        self, param: Tensor, spec: StateSpec, name: str, value: Tensor, as_saved: bool
    ) -> None:
        dtype = value.dtype if as_saved else spec.dtype_of(name, param)
        if name in spec.slots:
            self._fp16_warning.give_for(dtype)
        self.state[param][name] = value.to(spec.device_of(param), dtype)
        # At once, so that the device never holds all of the wide state.
        if name in spec.slots and spec.is_coded(param, param):
            convert_slots(self.state[param], param, to_codes=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._template = None
        self._forget_plans()
        self._watch_gradients(*self.param_groups)


def _seed_from_weights(group: Group) -> None:
    """Give other random numbers to an optimizer that is built anew for weights that have moved.

    Its steps count from 1 again. With the same numbers at each round of, say, federated training, a
    weight would always be rounded the same way: most would stand still, and some run away. The seed
    follows from the weights before the first step, so replicas get the same.
    """
    param = max(group["params"], key=torch.numel, default=None)
    local = shards.local_of(param)
    # torch.distributed takes a step only to make the state exist, and then asks for every key.
    if local is None or any(frames_in("torch.distributed.checkpoint.state_dict")):
        return
    is_traced = torch._C._len_torch_dispatch_stack()
    if layout.has_address(local) and local.itemsize == 2 and not is_traced:
        total = local.detach().view(torch.int16).sum(dtype=torch.int16)
        first = _FIRST_SUMS.setdefault(param, total)
        if first is not total and (seed := int(total) - int(first)):
            group[_SEED_KEY] = seed


def backends_used(optimizer: FusedOptimizer) -> list[str]:
    """The back ends that served the last step."""
    return sorted({name for plan in optimizer._plans.values() for name in plan.backends})
