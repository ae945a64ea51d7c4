"""The proof that a plan tells of a client's records only through noisy record sums.

A slot is *raw* if the client fills it from what it holds: its data, its state, or its site's key.
The proof has one rule. **Nothing may read a raw slot, except that a noisy record sum may run over
a sequence of records.** Every other slot is then computed from those sums and from values that do
not depend on the records. So is all that leaves, and so is whether any step fails.

Each such sum is a sampled Gaussian mechanism, whose function may depend on the sums before it and
on the server. Their number is fixed by the contract, so adaptive composition gives the epsilon.

No raw value is followed through the plan, since the first step that reads one ends the proof.
`leaks.py` follows it, only to explain. `docs/guides/record-privacy.md` lists what is assumed.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence

import attrs

from fedcontract.audit.epsilon import Event
from fedcontract.audit.leaks import MOST_KINDS, Cause, Fault, Leak, Tracer
from fedcontract.compiler.disclosure.names import parameter_names
from fedcontract.compiler.plan import Fold, Plan, RecordSum, Slot, Step, Transform, Unstack
from fedcontract.ir.leaves import Leaf
from fedcontract.ir.nodes import Constant
from fedcontract.python.leaf import PythonLeaf
from fedcontract.types.algebra import SequenceType, contains
from fedcontract.types.parts import is_static, tensor_types

# These faults cost the epsilon, but leave it true that only record sums read the records.
_OF_THE_NOISE: tuple[Cause, ...] = ("exact", "uncounted", "too_many")


@attrs.frozen
class RecordSource:
    """A parameter whose elements are taken as records, by its position in `plan.parameters`."""

    name: str
    position: int
    record: str


@attrs.frozen
class Proof:
    """What is proved of one call. It has an epsilon only if `leak` is None.

    `noisy_sums` counts the sums by `(sampling_rate, noise_multiplier)`, and is empty with a leak.
    `beyond_record_sums` is None if nothing leaves but record sums, be they noisy or exact.
    """

    noisy_sums: Mapping[Event, int] = attrs.field(hash=False)
    leak: Leak | None
    beyond_record_sums: Leak | None
    records: tuple[RecordSource, ...]


def prove(plan: Plan) -> Proof:
    """Check the rule for each step that a client runs, and each value that it sends or keeps."""
    own = [slot for slot in plan.parameters if slot.at_clients]
    data = set(own).difference(plan.state.parameters)
    secret = attrs.astuple(plan.site, recurse=False) if plan.site else ()
    check = _Check(raw={*own, *secret}, records=set(filter(_holds_records, data)))
    for exchange in plan.exchanges:
        check.steps(exchange.stage.local, times=1)
        check.unread(None, [*exchange.up, *(x for each in exchange.masked for x in each.reads)])
    # Storing the data could fail for its size. A state that is only passed on was stored before.
    check.unread(None, (slot for slot in plan.state.results if slot in data), "kept")
    if not own:  # An epsilon of zero would mislead an author who only left out the placement.
        sequences = (x for x in plan.parameters if isinstance(x.type, SequenceType))
        check.faults += [Fault("unplaced", None, slot) for slot in sequences]
    if len(check.sums) > MOST_KINDS:
        check.faults.append(Fault("too_many"))

    tracer, names = Tracer(plan, check.records), parameter_names(plan)
    return Proof(
        noisy_sums={} if check.faults else dict(+check.sums),
        leak=tracer.leak(check.faults),
        beyond_record_sums=tracer.leak([x for x in check.faults if x.cause not in _OF_THE_NOISE]),
        records=tuple(
            RecordSource(names[slot], position, str(slot.type.children()[0]))
            for position, slot in enumerate(plan.parameters)
            if slot in check.records
        ),
    )


def _holds_records(slot: Slot) -> bool:
    """Whether it is a sequence of elements of one shape. Any other element may be a batch."""
    whole = slot.type
    return isinstance(whole, SequenceType) and all(map(is_static, tensor_types(whole.element)))


class _Check:
    """One pass over the clients' steps. It counts the noisy sums, and lists the faults."""

    def __init__(self, raw: set[Slot], records: set[Slot]) -> None:
        self.raw, self.records = raw, records
        self.sums = collections.Counter[Event]()
        self.faults: list[Fault] = []
        # Only of what the client makes itself. The server could send a sequence of any length.
        self._lengths: dict[Slot, int] = {}
        self._is_pure = functools.cache(_is_pure)

    def steps(self, steps: Sequence[Step], times: int | None) -> None:
        """Check steps that each run `times` times in a call. None is a number that is not known."""
        for step in steps:
            match step.op:
                case RecordSum() as op:
                    self._record_sum(step, op, times)
                case Fold(body) | Transform(body):
                    self.unread(step, [*step.inputs, *body.results])
                    length = self._lengths.get(step.inputs[0])
                    known = None if times is None or length is None else times * length
                    self.steps(body.steps, known)
                case Constant(array) if array.ndim:
                    self._lengths[step.outputs[0]] = len(array)
                case Unstack() if step.inputs[0] in self._lengths:
                    self._lengths[step.outputs[0]] = self._lengths[step.inputs[0]]
                case op:
                    self.unread(step, step.reads)
                    if isinstance(op, Leaf) and not self._is_pure(op):
                        self.faults.append(Fault("impure", step))

    def unread(self, step: Step | None, slots: Iterable[Slot], cause: Cause = "read") -> None:
        """Require that none of these slots is raw."""
        self.faults += [Fault(cause, step, slot) for slot in slots if slot in self.raw]

    def _record_sum(self, step: Step, op: RecordSum, times: int | None) -> None:
        (sequence, _key, _min_records, _may_fail, *turns), mechanism = step.inputs, op.mechanism
        # A record sum inside the function reads the site's key, and so is refused here too.
        self.unread(step, [*turns, *op.body.free], "captured")
        self.steps(op.body.steps, times=None)
        if sequence not in self.records:
            self.unread(step, [sequence])
        elif not mechanism.noise_multiplier:
            self.faults.append(Fault("exact", step, sequence))
        elif times is None:
            self.faults.append(Fault("uncounted", step, sequence))
        else:
            self.sums[mechanism.sampling_rate, mechanism.noise_multiplier] += times


def _is_pure(leaf: Leaf) -> bool:
    """Any other leaf could read the site's files, or remember one record until the next.

    So could a sequence that a leaf returns: a dataset is lazy, and may hold a variable.
    """
    if isinstance(leaf, PythonLeaf) or contains(leaf.type_signature.result, SequenceType):
        return False
    return set(leaf.ops().values()) <= {"pure"}
