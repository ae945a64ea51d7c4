"""What a run's epsilon is about: whole clients, single records, or nothing."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from fedcontract.ir.nodes import intrinsics_in
from fedcontract.learning.templates import LearningProcess
from fedcontract.templates.processes import parameters_of
from fedcontract.types.algebra import FederatedType, SequenceType
from fedcontract.types.parts import tensor_types


@attrs.frozen
class Guarantee:
    """The privacy of one round. That of whole clients goes first, where a process has both.

    `noisy_sums` are those that the audit proves to be all that a round shows of the records. `gap`
    says why a process that looks private has no epsilon.
    """

    covers_clients: bool = False
    noisy_sums: Mapping[tuple[float, float], int] = attrs.field(factory=dict)
    gap: str = ""

    @classmethod
    def of(cls, process: LearningProcess) -> Guarantee:
        """The guarantee that follows from a process's contract."""
        if process.privacy is not None or not _has_record_sum(process):
            return cls(process.privacy is not None, gap=process.why_not_private)
        from fedcontract.audit import report  # Importing the library does not import the audit.

        proof = report(process.next).proof
        return cls(gap=str(proof.leak)) if proof.leak else cls(noisy_sums=proof.noisy_sums)

    @property
    def holds(self) -> bool:
        """Whether a round has a finite epsilon."""
        return self.covers_clients or bool(self.noisy_sums)


def takes_examples(process: LearningProcess) -> bool:
    """Whether each element of a client's data is one record of a record sum, and so no batch."""
    data = parameters_of(process)[1]
    sequence = data.member if isinstance(data, FederatedType) else None
    if not (isinstance(sequence, SequenceType) and _has_record_sum(process)):
        return False
    return all(None not in (x.shape or ()) for x in tensor_types(sequence.element))


def _has_record_sum(process: LearningProcess) -> bool:
    return "sequence_record_sum" in intrinsics_in(process.next.body)
