"""PyTorch's optimizers, as rules with PyTorch's formulas. Whatever is not translated is refused.

The user's function is called on parameters that hold no data, and only the settings of the
optimizer that it returns are read.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.learning.optimizers import builders
from fedcontract.learning.optimizers.rule import Formula, Rule, weight_types
from fedcontract.types.algebra import TensorType
from fedcontract.types.dtypes import dtype_name
from fedcontract.types.source import explain, function_line, type_error

Factory = Callable[[Any], Any]

EXAMPLE = "lambda parameters: torch.optim.SGD(parameters, lr=0.1)"
_SCHEDULE = (
    "Return the optimizer alone, and wrap the function: "
    "optimizers.schedule_learning_rate(optimizers.to_optimizer(function), schedule)."
)
_ONE_GROUP = (
    "Pass `parameters` on as they are, with one set of settings. "
    "To keep a parameter from training, call requires_grad_(False) on it in the module."
)
# These choose among PyTorch's kernels, which all take the same step.
_KERNEL_SETTINGS = ("foreach", "fused", "capturable")
_ANY_WEIGHTS = (TensorType(np.float32, [2, 2]), TensorType(np.float32, [2]))


def is_torch_optimizer(given: Any) -> bool:
    """Whether this is a PyTorch optimizer. If PyTorch has not been imported, it cannot be one."""
    return isinstance(given, getattr(sys.modules.get("torch.optim"), "Optimizer", ()))


def translate(factory: Factory) -> Rule:
    """An optimizer that takes the steps that `factory(parameters)` would."""
    name, settings = _read(factory, _ANY_WEIGHTS)
    rule = _TRANSLATIONS[name](**settings)
    return _Translated(**attrs.asdict(rule, recurse=False), factory=factory, read=(name, settings))


@attrs.frozen(eq=False, kw_only=True)
class _Translated(Rule):
    """A rule that asks the user's function again, once the weights' types are known."""

    factory: Factory
    read: tuple[str, dict[str, Any]]

    def initialize(self, specs: Any) -> Any:
        weights = weight_types(specs)
        if any(weight.dtype.kind == "c" for weight in weights):
            _refuse(self.factory, "complex parameters", "Keep the two parts as real parameters.")
        if weights and _read(self.factory, weights) != self.read:
            _refuse(self.factory, "settings that change from call to call", "Use fixed numbers.")
        return super().initialize(specs)

    def working_dtype(self, weight: Any) -> np.dtype[Any]:
        # In float16, Adam's eps is 0 and small squares vanish.
        return np.promote_types(super().working_dtype(weight), np.float32)


def _read(factory: Factory, weights: Sequence[TensorType]) -> tuple[str, dict[str, Any]]:
    """The class and the settings of the optimizer that a function makes for such weights."""
    import torch

    parameters = [_stand_in(weight) for weight in weights]
    try:
        optimizer = factory(list(parameters))
    except Exception as error:  # It is the user's code, and may not be meant for PyTorch at all.
        problem = f"Given a model's parameters, it raised {type(error).__name__}: {error}"
        raise _not_a_factory(factory, problem) from error
    members = optimizer if isinstance(optimizer, tuple | list) else [optimizer]
    if any(isinstance(member, torch.optim.lr_scheduler.LRScheduler) for member in members):
        _refuse(factory, "a scheduler", _SCHEDULE)
    kind = type(optimizer)
    if not is_torch_optimizer(optimizer):
        raise _not_a_factory(factory, f"It returned a {kind.__name__}.")
    if kind.__name__ not in _TRANSLATIONS or kind is not getattr(torch.optim, kind.__name__):
        raise type_error(
            f"The PyTorch optimizer {kind.__module__}.{kind.__name__} is not supported.",
            f"Use torch.optim's own {', '.join(_TRANSLATIONS)}, or one from learning.optimizers.",
        )
    return kind.__name__, _settings(factory, optimizer, parameters)


def _stand_in(weight: TensorType) -> Any:
    import torch

    shape = [1 if size is None else size for size in weight.shape or ()]
    dtype = getattr(torch, dtype_name(weight.dtype))
    return torch.nn.Parameter(torch.zeros((), dtype=dtype).expand(shape))


def _settings(factory: Factory, optimizer: Any, parameters: list[Any]) -> dict[str, Any]:
    """The settings of an optimizer that is new, and that treats all the parameters alike."""
    group, *others = optimizer.param_groups
    if others:
        _refuse(factory, f"{len(others) + 1} parameter groups", _ONE_GROUP)
    held = sorted(id(parameter) for parameter in group["params"] if parameter.requires_grad)
    if held != sorted(map(id, parameters)):
        _refuse(factory, "other parameters than all those that the function is given", _ONE_GROUP)
    if "initial_lr" in group:
        _refuse(factory, "a scheduler", _SCHEDULE)
    hooks = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    hooks += [x for p in parameters for x in (p._backward_hooks, p._post_accumulate_grad_hooks)]
    if any(hooks) or "step" in vars(optimizer):
        _refuse(factory, "hooks, or a step of your own", "Subclass learning.optimizers.Optimizer.")
    if any(optimizer.state.values()):
        _refuse(factory, "a state from earlier steps", "Return a new optimizer.")

    wanted = builders.keywords_of(_TRANSLATIONS[type(optimizer).__name__])
    for key in optimizer.defaults.keys() - {*wanted, *_KERNEL_SETTINGS}:
        if group[key]:
            _refuse(factory, f"{key}={group[key]!r}", "Leave that setting out.")
    return {key: _plain(group[key]) for key in wanted}


def _plain(setting: Any) -> Any:
    if isinstance(setting, tuple | list):
        return tuple(map(_plain, setting))
    return setting.item() if hasattr(setting, "item") else setting


def _refuse(factory: Factory, what: str, way_out: str) -> NoReturn:
    problem = f"A PyTorch optimizer is not supported with {what}."
    raise ValueError(explain(problem, way_out, function_line(factory)))


def _not_a_factory(factory: Factory, problem: str) -> TypeError:
    rule = "A function of one argument must make a PyTorch optimizer from parameters."
    way_out = f"Write {EXAMPLE}, or pass an optimizer such as build_sgdm(0.1)."
    return TypeError(explain(f"{rule} {problem}", way_out, function_line(factory)))


def _sgd(
    *,
    lr: float,
    momentum: float,
    dampening: float,
    nesterov: bool,
    weight_decay: float,
    maximize: bool,
) -> Rule:
    def formula(h: Any, w: Any, g: Any, v: Any) -> tuple[Any, ...]:
        # The first gradient fills the buffer, and is not dampened.
        v = h.momentum * v + (g * (1 - h.dampening * arrays.sign(h.step - 1)) if dampening else g)
        return w - h.learning_rate * (g + h.momentum * v if nesterov else v), v

    hparams = {"learning_rate": lr}
    if momentum:
        hparams |= {"momentum": momentum} | ({"dampening": dampening} if dampening else {})
        rule = Rule(formula, hparams, {"accumulator": 0.0}, counts_steps=bool(dampening))
    else:
        rule = Rule(builders.descend, hparams)
    return _with_common_settings(rule, _with_penalty, weight_decay, maximize)


def _adam(
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    amsgrad: bool,
    weight_decay: float,
    decoupled_weight_decay: bool,
    maximize: bool,
) -> Rule:
    def formula(h: Any, w: Any, g: Any, m: Any, v: Any, *peak: Any) -> tuple[Any, ...]:
        m = m + (g - m) * (1 - h.beta_1)
        v = h.beta_2 * v + (1 - h.beta_2) * g * g
        peak = tuple(arrays.maximum(x, v) for x in peak)
        # Unlike TFF and Keras, PyTorch corrects the root for its bias before it adds epsilon.
        root = arrays.sqrt(peak[0] if peak else v) / arrays.sqrt(1 - h.beta_2**h.step)
        return w - h.learning_rate / (1 - h.beta_1**h.step) * m / (root + h.epsilon), m, v, *peak

    hparams = {"learning_rate": lr, "beta_1": betas[0], "beta_2": betas[1], "epsilon": eps}
    slots = builders.MOMENTS | ({"peak": 0.0} if amsgrad else {})
    decay = builders.decayed if decoupled_weight_decay else _with_penalty
    rule = Rule(formula, hparams, slots, counts_steps=True)
    return _with_common_settings(rule, decay, weight_decay, maximize)


def _with_common_settings(
    rule: Rule, decay: Callable[[Formula], Formula], weight_decay: float, maximize: bool
) -> Rule:
    formula, hparams = rule.formula, dict(rule.hparams)
    if weight_decay:
        formula, hparams["weight_decay"] = decay(formula), weight_decay
    hparams = {name: float(number) for name, number in hparams.items()}
    return attrs.evolve(rule, formula=_ascending(formula) if maximize else formula, hparams=hparams)


def _with_penalty(formula: Formula) -> Formula:
    return lambda h, w, g, *slots: formula(h, w, g + h.weight_decay * w, *slots)


def _ascending(formula: Formula) -> Formula:
    return lambda h, w, g, *slots: formula(h, w, -g, *slots)


_TRANSLATIONS: dict[str, Callable[..., Rule]] = {"SGD": _sgd, "Adam": _adam, "AdamW": _adam}
