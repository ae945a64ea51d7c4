"""Which results of a round its noise covers, worked out from the round's IR.

All that the server learns of the clients, even their number, comes through an aggregate. So the
walk marks the result of each aggregate as exact, and passes the mark on to whatever is computed
from it. Only one thing takes it off: inside a declared mechanism, a sum meets that mechanism's
noise, of which there must be a number for each of the sums'. That the noise is large enough is the
declaration's word.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from fedcontract.aggregators.mechanism import GaussianMechanism, declared, has_noise, mechanism_of
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.intrinsics import SECURE_SUMS
from fedcontract.ir.leaves import Leaf
from fedcontract.ir.walk import Closure, Origin, Site, Walker
from fedcontract.tracing.computation import Computation
from fedcontract.types.algebra import FunctionType, TensorType, Type, contains
from fedcontract.types.parts import Array, assemble, part_types, parts_by_path, parts_of

# These combine no two clients. Any intrinsic that the walk does not name counts as an aggregate.
_LOCAL = frozenset(
    [f"federated_{name}" for name in ("eval", "is_masked", "select")]
    + ["federated_client_seeds", "federated_secret_seeds", "local_seed"]
    + [
        f"sequence_{name}"
        for name in ("map", "reduce", "sum", "length", "stack", "range", "record_sum")
    ]
)
# A mean is not among them, since it divides by an exact count.
_SUMS = ("federated_sum", "federated_aggregate", *SECURE_SUMS)


@attrs.frozen
class Coverage:
    """The mechanism that covers a round's state, or why none does, and its exact results."""

    mechanism: GaussianMechanism | None = None
    gap: str = ""
    exact: tuple[str, ...] = ()


def coverage_of(round_fn: Computation, claim: GaussianMechanism | None) -> Coverage:
    """What the noise covers of a `LearningProcess`'s `next`."""
    if not has_noise(round_fn):
        gap = (
            "The process claims privacy, but its contract has no federated_noise. Other random "
            "numbers follow a seed, and hide nothing. Use a DifferentiallyPrivateFactory."
        )
        return Coverage(gap=gap if claim else "")
    body, walk = declared(round_fn, claim).body, _Walk()
    parameter, result = body.type_signature.children()
    outputs = walk.call(Site(None), Closure(body), _filled(parameter, None))
    if not walk.mechanisms:
        return Coverage(
            gap="The contract has federated_noise, but no mechanism says how much. Use a "
            "DifferentiallyPrivateFactory, or set `privacy` on the factory that adds the noise "
            "or on the process."
        )
    exact = []
    marked = zip((path for path, _ in parts_by_path(result)), parts_of(outputs), strict=True)
    # The weights come last, because the rest of the state shows better where a gap begins.
    for path, mark in sorted(marked, key=lambda x: x[0][:2] == ("state", "global_model_weights")):
        # A client's state is read in the next round, so it must be as clean as the server's.
        if mark and path[0] in ("state", "client_states"):
            where = f" ({mark.origin.source})" if mark.origin.source else ""
            return Coverage(
                gap=f"No epsilon holds, since {'/'.join(path)} depends on {mark.origin}{where}, "
                "which no mechanism covers. Let only a private aggregator's results reach the "
                "state, and give it only what each client computes alone."
            )
        if path[0] == "client_reports":
            exact.append(path[0])
        elif mark:
            exact.append("/".join(path))
    return Coverage(_composed(walk.mechanisms), exact=tuple(dict.fromkeys(exact)))


def _composed(mechanisms: Sequence[GaussianMechanism]) -> GaussianMechanism:
    """The one mechanism that equals several on the same cohort: their values of 1/z² add up."""
    if len(mechanisms) == 1:
        return mechanisms[0]
    precision = sum(x.noise_multiplier**-2 for x in mechanisms)
    # A private total beside a private mean divides by 1, which says nothing of the cohort.
    return GaussianMechanism(precision**-0.5, max(x.clients_per_round for x in mechanisms))


class _Kind(enum.Enum):
    SUM = enum.auto()  # A mechanism's aggregate, which its noise can still cover.
    NOISE = enum.auto()  # A mechanism's noise, before it is added.
    EXACT = enum.auto()


@attrs.frozen(eq=False)
class _Sum:
    """One tensor of a mechanism's aggregate."""

    size: int
    origin: Origin


@attrs.frozen
class _Mark:
    """Why noise does not cover a value. A covered value, or a client's own, has no mark."""

    kind: _Kind
    origin: Origin
    sums: frozenset[_Sum] = frozenset()


class _Walk(Walker):
    def __init__(self) -> None:
        self.mechanisms: list[GaussianMechanism] = []
        self._is_in_mechanism = False
        self._noised: set[_Sum] = set()
        self._noise_size = 0

    def call(self, site: Site, function: Closure, argument: Any = ()) -> Any:
        result = function.body.type_signature.result
        is_clean = site.is_local and not any(_marks((function, argument)))
        if is_clean and not contains(result, FunctionType):
            return _filled(result, None)  # This spares the walk nearly all of a client's work.
        mechanism = mechanism_of(function.body)
        if mechanism is None or site.is_local or self._is_in_mechanism:
            return super().call(site, function, argument)
        self.mechanisms.append(mechanism)
        self._is_in_mechanism, self._noised, self._noise_size = True, set(), 0
        outputs = super().call(site, function, argument)
        self._is_in_mechanism = False
        # A leaf that is given a sum with its noise may be given a count or a loss too.
        if sum(x.size for x in self._noised) > self._noise_size:
            least = min(self._noised, key=lambda x: (x.size, str(x.origin)))
            return _filled(result, _Mark(_Kind.EXACT, least.origin))
        return assemble(result, map(_exact, parts_of(outputs)))  # Bare noise could be subtracted.

    def _intrinsic(self, site: Site, name: str, result: Type, inputs: Sequence[Any]) -> Any:
        if name in ("federated_value", "federated_zip"):
            return inputs[0]
        if name == "federated_map":
            return self.call(site.locally(None), *inputs)
        if name == "federated_broadcast":
            # With it, one client could move what all the others send, by more than any clip.
            return assemble(result, map(_exact, parts_of(inputs[0])))
        if name == "federated_noise":
            self._noise_size += sum(map(_size, part_types(result)))
            mark = _Mark(_Kind.NOISE, site.origin) if self._is_in_mechanism else None
            return _filled(result, mark)
        earlier = _exact(next(filter(None, _marks(tuple(inputs))), None))
        if earlier or name in _LOCAL:
            return _filled(result, earlier)
        if not (self._is_in_mechanism and name in _SUMS):
            return _filled(result, _Mark(_Kind.EXACT, site.origin))
        sizes = map(_size, part_types(result))
        # Secure sums of floats need a count of the clients, which only takes their offsets off.
        sums = [_Sum(0 if name in SECURE_SUMS and x == 1 else x, site.origin) for x in sizes]
        return assemble(result, [_Mark(_Kind.SUM, x.origin, frozenset([x])) for x in sums])

    def constant(self, site: Site, array: Array) -> None:
        return None

    def arithmetic(self, site: Site, op: Arithmetic, *operands: Any) -> _Mark | None:
        return self._combined(operands)

    def leaf(self, site: Site, leaf: Leaf, parts: Sequence[Any]) -> Sequence[Any]:
        return [self._combined(parts)] * len(part_types(leaf.type_signature.result))

    def _combined(self, marks: Sequence[_Mark | None]) -> _Mark | None:
        """The mark of a value that is computed from values with the given marks."""
        kinds = {mark.kind: mark for mark in marks if mark}
        sums = frozenset(x for mark in marks if mark for x in mark.sums)
        if _Kind.EXACT in kinds or _Kind.SUM not in kinds:
            return kinds.get(_Kind.EXACT) or kinds.get(_Kind.NOISE)
        if _Kind.NOISE not in kinds:
            return attrs.evolve(kinds[_Kind.SUM], sums=sums)
        self._noised |= sums
        return None


def _size(part: Type) -> int:
    return math.prod(x or 1 for x in part.shape or ()) if isinstance(part, TensorType) else 1


def _exact(part: Any) -> Any:
    return _Mark(_Kind.EXACT, part.origin) if isinstance(part, _Mark) else part


def _marks(value: Any) -> Iterator[_Mark | None]:
    """The marks of a value's parts, and of all that its functions have captured."""
    for part in parts_of(value):
        yield from _marks(part.captured) if isinstance(part, Closure) else [part]


def _filled(whole: Type, mark: _Mark | None) -> Any:
    return assemble(whole, [mark] * len(part_types(whole)))
