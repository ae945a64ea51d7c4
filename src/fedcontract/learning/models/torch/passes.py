"""A `TorchModel` as a `LocalModel`."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.ir import files
from fedcontract.learning.models.local import BatchResult, LocalModel
from fedcontract.learning.models.torch.examples import trace_example_gradient
from fedcontract.learning.models.torch.forward import run_forward
from fedcontract.learning.models.torch.model import TorchModel
from fedcontract.learning.models.torch.python_state import Change
from fedcontract.learning.models.torch.settings import settings_of
from fedcontract.learning.models.torch_layout import Layout
from fedcontract.learning.models.weights import ModelWeights
from fedcontract.torch import arithmetic, computation, gradients, manual_seed
from fedcontract.torch.tracer import have_gradients
from fedcontract.torch.tracing.stand_ins import StandIn
from fedcontract.tracing.computation import Computation
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.value import unpacked
from fedcontract.types.algebra import Type
from fedcontract.types.parts import tensor_types
from fedcontract.types.source import explain, type_error
from fedcontract.types.values import infer_type

_KEEP_IN_BUFFER = "Keep it in a tensor, with register_buffer. If it is a cache, fill it beforehand."
_ANY_SIZE = (
    "  The batch is {}, and several sizes were tried for each ?. "
    "If the model needs one size, declare it in input_spec with a TensorType."
)


@attrs.define
class _Findings:
    """What the traces of one pass have shown. There is a trace for each branch on a size.

    `written` has positions among the non-trainable weights. `reached` has, for each trace, those of
    the trainable ones that have a gradient. `changes` are what it did to Python objects.
    """

    written: set[int] = attrs.field(factory=set)
    reached: list[set[int]] = attrs.field(factory=list)
    changes: list[Change] = attrs.field(factory=list)

    @property
    def ever_reached(self) -> set[int]:
        return set().union(*self.reached)

    @property
    def occasional(self) -> tuple[tuple[int, ...], ...]:
        """The weights that only some traces reach, in groups that are reached together."""
        groups = collections.defaultdict(list)
        for at in sorted(self.ever_reached):
            groups[tuple(at in each for each in self.reached)].append(at)
        return tuple(tuple(group) for where, group in groups.items() if not all(where))


def from_torch(model: TorchModel) -> LocalModel:
    """The computations of a PyTorch model."""
    layout = model.layout
    weights = ModelWeights(*layout.arrays())
    _check_trainable(layout)
    totals = collections.OrderedDict.fromkeys(model.metrics, (np.float32(0), np.float32(0)))
    types = infer_type(weights), infer_type(totals), model.input_spec, np.int64
    train, in_training = _checked_pass(model, layout, types, training=True)
    evaluate, in_evaluation = _checked_pass(model, layout, types, training=False)
    changing = tuple(sorted(in_training.written))

    def finalize(totals: Any) -> Any:
        return collections.OrderedDict(
            (name, total / arrays.where(arrays.equal(count, 0), 1, count))
            for name, (total, count) in unpacked(totals).items()
        )

    layers = [[x.layers for x in kind] for kind in (layout.trainable, layout.others)]
    return LocalModel(
        initial_weights=weights,
        batch_type=model.input_spec,
        zero_totals=totals,
        train=train,
        evaluate=evaluate,
        finalize=federated_computation(finalize, types[1]),
        example_gradient=functools.partial(trace_example_gradient, model, layout, types[0]),
        differentiate=_gradient_of,
        changing=changing,
        changing_in_evaluation=tuple(sorted(in_evaluation.written)),
        statistics={at: layout.others[at].name for at in changing},
        idle=tuple(sorted(set(range(len(weights.trainable))) - in_training.ever_reached)),
        occasional=in_training.occasional,
        layers=ModelWeights(layers[0], layers[1] + [set() for _ in layout.roles]),
        weight_names=layout.names_in(model.module),
        settings=settings_of(model),
        cannot_train=_why_not_trained(layout, in_training),
    )


def _checked_pass(
    model: TorchModel, layout: Layout, types: Any, *, training: bool
) -> tuple[Computation, _Findings]:
    """A pass that is the same for every batch, whatever the one before has left in Python."""
    found = _Findings()
    try:
        leaf = _traced(model, layout, types, found, training)
    except (RuntimeError, ValueError) as error:  # As PyTorch raises for shapes that do not fit.
        if any(None in (x.shape or ()) for x in tensor_types(model.input_spec)):
            error.add_note(_ANY_SIZE.format(model.input_spec))
        raise

    def matter(changes: Sequence[Change]) -> bool:
        again = _Findings(set(found.written), list(found.reached))
        try:
            second = _traced(model, layout, types, again, training, after=changes)
        except Exception:  # Such as the use of a tensor from the first trace.
            return True
        names = {x.name for x in changes}
        is_moving = any(x.name in names and not x.is_repetition for x in again.changes)
        is_growing = any(x.name not in {y.name for y in found.changes} for x in again.changes)
        return is_moving or is_growing or files.write(second.body) != files.write(leaf.body)

    if found.changes and matter(found.changes):
        change = next((x for x in found.changes if matter([x])), found.changes[0])
        what, way_out = (
            (f"draws from {change.name}", "Use PyTorch's random ops, and choose with torch.where.")
            if change.is_draw
            else (f"keeps {change.name} from one batch to the next", _KEEP_IN_BUFFER)
        )
        problem = f"The model {what}, but is traced once, so every batch would see the same value."
        raise type_error(problem, way_out)
    return leaf, found


def _traced(
    model: TorchModel,
    layout: Layout,
    types: Any,
    found: _Findings,
    training: bool,
    after: Sequence[Change] = (),
) -> Computation:
    returned: list[tuple[int, Any]] = []  # What each branch knew of the others.

    def run(weights: Any, totals: Any, batch: Any, seed: Any) -> BatchResult:
        manual_seed(seed)
        trainable, others = map(list, weights)
        stand_ins = dict(zip(layout.trainable + layout.others, trainable + others, strict=False))
        outcome = run_forward(model, stand_ins, batch, training=training, after=after)
        trainable = [x if x.requires_grad else x.detach() for x in trainable]  # Frozen by now.
        slopes = gradients(outcome.objective, trainable) if training and trainable else []
        found.written |= {at for at, x in enumerate(layout.others) if x in outcome.renewed}
        have = have_gradients(outcome.objective, trainable) if training else []
        if isinstance(seed, StandIn):  # An eager run keeps to what the traces found.
            found.reached.append({at for at, has_gradient in enumerate(have) if has_gradient})
            returned.append((len(found.written), found.occasional))
        found.changes = found.changes or outcome.changes
        sums = collections.OrderedDict(
            (name, (totals[name][0] + total, totals[name][1] + count))
            for name, (total, count) in zip(model.metrics, outcome.measures, strict=True)
        )
        state = [outcome.renewed.get(layout.others[at], others[at]) for at in sorted(found.written)]
        used = tuple(have[group[0]] for group in found.occasional)
        return BatchResult(outcome.loss, outcome.rows, sums, slopes, state, used=used)

    run.__name__ = "train" if training else "evaluate"
    leaf: Computation = computation(run, *types)
    if returned[0] != returned[-1]:  # A later branch showed that the first has more to return.
        leaf = computation(run, *types)
    return leaf


def _gradient_of(term: Callable[..., Any], *types: Type) -> Computation:
    def loss_term_gradient(weights: Any, inputs: Any) -> Any:
        return gradients(term(arithmetic.apply, weights, inputs), weights)

    gradient: Computation = computation(loss_term_gradient, *types)
    return gradient


def _check_trainable(layout: Layout) -> None:
    owners: dict[int, str] = {}
    for weight in layout.trainable:
        if not weight.tensor.is_floating_point():
            raise type_error(
                f"The parameter {weight.name} is {weight.tensor.dtype}, which cannot be trained.",
                "Keep its real and imaginary parts as floats, and use torch.view_as_complex.",
            )
        owner = owners.setdefault(weight.tensor.data_ptr(), weight.name)
        if owner != weight.name and weight.tensor.numel():
            raise type_error(
                f"{owner} and {weight.name} are two parameters in the same memory.",
                "To tie them, use one Parameter in both places, as in b.weight = a.weight.",
            )


def _why_not_trained(layout: Layout, found: _Findings) -> str:
    if not found.ever_reached:
        return explain(
            "The loss depends on no parameter that requires a gradient.",
            "Unfreeze some parameters, and do not detach the output.",
        )
    for weight in layout.trainable:
        if weight.tensor._backward_hooks or weight.tensor._post_accumulate_grad_hooks:
            return explain(
                f"The parameter {weight.name} has a hook on its gradient, which cannot be stored.",
                "Remove it. To change gradients, give blocks.train an adjust_gradient.",
            )
    for weight in (layout.others[at] for at in sorted(found.written)):
        if not weight.tensor.isfinite().all():
            return explain(
                f"Training changes {weight.name}, which is not finite, so it cannot be averaged.",
                "Start it from a finite value.",
            )
    return ""
