from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DTYPE_UNSPECIFIED: _ClassVar[DType]
    DTYPE_STR: _ClassVar[DType]
    DTYPE_BOOL: _ClassVar[DType]
    DTYPE_INT8: _ClassVar[DType]
    DTYPE_INT16: _ClassVar[DType]
    DTYPE_INT32: _ClassVar[DType]
    DTYPE_INT64: _ClassVar[DType]
    DTYPE_UINT8: _ClassVar[DType]
    DTYPE_UINT16: _ClassVar[DType]
    DTYPE_UINT32: _ClassVar[DType]
    DTYPE_UINT64: _ClassVar[DType]
    DTYPE_FLOAT16: _ClassVar[DType]
    DTYPE_FLOAT32: _ClassVar[DType]
    DTYPE_FLOAT64: _ClassVar[DType]
    DTYPE_COMPLEX64: _ClassVar[DType]
    DTYPE_COMPLEX128: _ClassVar[DType]
    DTYPE_BFLOAT16: _ClassVar[DType]
DTYPE_UNSPECIFIED: DType
DTYPE_STR: DType
DTYPE_BOOL: DType
DTYPE_INT8: DType
DTYPE_INT16: DType
DTYPE_INT32: DType
DTYPE_INT64: DType
DTYPE_UINT8: DType
DTYPE_UINT16: DType
DTYPE_UINT32: DType
DTYPE_UINT64: DType
DTYPE_FLOAT16: DType
DTYPE_FLOAT32: DType
DTYPE_FLOAT64: DType
DTYPE_COMPLEX64: DType
DTYPE_COMPLEX128: DType
DTYPE_BFLOAT16: DType

class Nothing(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Description(_message.Message):
    __slots__ = ("contracts",)
    CONTRACTS_FIELD_NUMBER: _ClassVar[int]
    contracts: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, contracts: _Optional[_Iterable[str]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("serves_studies", "wants_offers")
    SERVES_STUDIES_FIELD_NUMBER: _ClassVar[int]
    WANTS_OFFERS_FIELD_NUMBER: _ClassVar[int]
    serves_studies: bool
    wants_offers: bool
    def __init__(self, serves_studies: bool = ..., wants_offers: bool = ...) -> None: ...

class Notice(_message.Message):
    __slots__ = ("welcome", "task", "dismissal", "replacement", "closed")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    DISMISSAL_FIELD_NUMBER: _ClassVar[int]
    REPLACEMENT_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    welcome: Nothing
    task: Task
    dismissal: Nothing
    replacement: Nothing
    closed: str
    def __init__(self, welcome: _Optional[_Union[Nothing, _Mapping]] = ..., task: _Optional[_Union[Task, _Mapping]] = ..., dismissal: _Optional[_Union[Nothing, _Mapping]] = ..., replacement: _Optional[_Union[Nothing, _Mapping]] = ..., closed: _Optional[str] = ...) -> None: ...

class Task(_message.Message):
    __slots__ = ("id", "payload_bytes", "work", "advertise", "share", "unmask", "offer", "keep", "study", "reading", "gives_turns")
    ID_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    WORK_FIELD_NUMBER: _ClassVar[int]
    ADVERTISE_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    UNMASK_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    STUDY_FIELD_NUMBER: _ClassVar[int]
    READING_FIELD_NUMBER: _ClassVar[int]
    GIVES_TURNS_FIELD_NUMBER: _ClassVar[int]
    id: str
    payload_bytes: int
    work: Work
    advertise: SumId
    share: Share
    unmask: Unmask
    offer: Offer
    keep: Keep
    study: Study
    reading: Reading
    gives_turns: bool
    def __init__(self, id: _Optional[str] = ..., payload_bytes: _Optional[int] = ..., work: _Optional[_Union[Work, _Mapping]] = ..., advertise: _Optional[_Union[SumId, _Mapping]] = ..., share: _Optional[_Union[Share, _Mapping]] = ..., unmask: _Optional[_Union[Unmask, _Mapping]] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ..., keep: _Optional[_Union[Keep, _Mapping]] = ..., study: _Optional[_Union[Study, _Mapping]] = ..., reading: _Optional[_Union[Reading, _Mapping]] = ..., gives_turns: bool = ...) -> None: ...

class Study(_message.Message):
    __slots__ = ("id", "name", "analyst")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ANALYST_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    analyst: str
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., analyst: _Optional[str] = ...) -> None: ...

class Reading(_message.Message):
    __slots__ = ("data_set", "schema", "batch_size", "shuffle")
    DATA_SET_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    data_set: str
    schema: str
    batch_size: int
    shuffle: bool
    def __init__(self, data_set: _Optional[str] = ..., schema: _Optional[str] = ..., batch_size: _Optional[int] = ..., shuffle: bool = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("contract",)
    CONTRACT_FIELD_NUMBER: _ClassVar[int]
    contract: str
    def __init__(self, contract: _Optional[str] = ...) -> None: ...

class Keep(_message.Message):
    __slots__ = ("file_name", "round", "sha256")
    FILE_NAME_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    file_name: str
    round: int
    sha256: str
    def __init__(self, file_name: _Optional[str] = ..., round: _Optional[int] = ..., sha256: _Optional[str] = ...) -> None: ...

class Work(_message.Message):
    __slots__ = ("contract", "call", "bindings", "exchange", "cohort_size", "letters", "obsolete", "frozen", "server")
    class FrozenEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    CONTRACT_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    BINDINGS_FIELD_NUMBER: _ClassVar[int]
    EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    COHORT_SIZE_FIELD_NUMBER: _ClassVar[int]
    LETTERS_FIELD_NUMBER: _ClassVar[int]
    OBSOLETE_FIELD_NUMBER: _ClassVar[int]
    FROZEN_FIELD_NUMBER: _ClassVar[int]
    SERVER_FIELD_NUMBER: _ClassVar[int]
    contract: str
    call: str
    bindings: _containers.RepeatedCompositeFieldContainer[Binding]
    exchange: Exchange
    cohort_size: int
    letters: Letters
    obsolete: _containers.RepeatedScalarFieldContainer[str]
    frozen: _containers.ScalarMap[int, bytes]
    server: str
    def __init__(self, contract: _Optional[str] = ..., call: _Optional[str] = ..., bindings: _Optional[_Iterable[_Union[Binding, _Mapping]]] = ..., exchange: _Optional[_Union[Exchange, _Mapping]] = ..., cohort_size: _Optional[int] = ..., letters: _Optional[_Union[Letters, _Mapping]] = ..., obsolete: _Optional[_Iterable[str]] = ..., frozen: _Optional[_Mapping[int, bytes]] = ..., server: _Optional[str] = ...) -> None: ...

class Binding(_message.Message):
    __slots__ = ("data", "state", "sent")
    DATA_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    SENT_FIELD_NUMBER: _ClassVar[int]
    data: Nothing
    state: str
    sent: Nothing
    def __init__(self, data: _Optional[_Union[Nothing, _Mapping]] = ..., state: _Optional[str] = ..., sent: _Optional[_Union[Nothing, _Mapping]] = ...) -> None: ...

class Exchange(_message.Message):
    __slots__ = ("index", "count", "parameters", "down", "up", "calls", "steps", "masked")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    DOWN_FIELD_NUMBER: _ClassVar[int]
    UP_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    MASKED_FIELD_NUMBER: _ClassVar[int]
    index: int
    count: int
    parameters: _containers.RepeatedCompositeFieldContainer[Parameter]
    down: _containers.RepeatedCompositeFieldContainer[Slot]
    up: _containers.RepeatedCompositeFieldContainer[Slot]
    calls: _containers.RepeatedCompositeFieldContainer[Call]
    steps: bytes
    masked: _containers.RepeatedCompositeFieldContainer[SecureSum]
    def __init__(self, index: _Optional[int] = ..., count: _Optional[int] = ..., parameters: _Optional[_Iterable[_Union[Parameter, _Mapping]]] = ..., down: _Optional[_Iterable[_Union[Slot, _Mapping]]] = ..., up: _Optional[_Iterable[_Union[Slot, _Mapping]]] = ..., calls: _Optional[_Iterable[_Union[Call, _Mapping]]] = ..., steps: _Optional[bytes] = ..., masked: _Optional[_Iterable[_Union[SecureSum, _Mapping]]] = ...) -> None: ...

class SecureSum(_message.Message):
    __slots__ = ("input", "bound")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    BOUND_FIELD_NUMBER: _ClassVar[int]
    input: Slot
    bound: int
    def __init__(self, input: _Optional[_Union[Slot, _Mapping]] = ..., bound: _Optional[int] = ...) -> None: ...

class Slot(_message.Message):
    __slots__ = ("number", "type")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    number: int
    type: str
    def __init__(self, number: _Optional[int] = ..., type: _Optional[str] = ...) -> None: ...

class Parameter(_message.Message):
    __slots__ = ("parts",)
    PARTS_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.RepeatedCompositeFieldContainer[Slot]
    def __init__(self, parts: _Optional[_Iterable[_Union[Slot, _Mapping]]] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("name", "inputs", "outputs")
    NAME_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    inputs: _containers.RepeatedScalarFieldContainer[int]
    outputs: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., inputs: _Optional[_Iterable[int]] = ..., outputs: _Optional[_Iterable[int]] = ...) -> None: ...

class SumId(_message.Message):
    __slots__ = ("contract", "call", "exchange")
    CONTRACT_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    contract: str
    call: str
    exchange: int
    def __init__(self, contract: _Optional[str] = ..., call: _Optional[str] = ..., exchange: _Optional[int] = ...) -> None: ...

class Keys(_message.Message):
    __slots__ = ("client", "letter_key", "mask_key", "seed_sha256", "certificate", "signature", "min_cohort")
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    LETTER_KEY_FIELD_NUMBER: _ClassVar[int]
    MASK_KEY_FIELD_NUMBER: _ClassVar[int]
    SEED_SHA256_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    MIN_COHORT_FIELD_NUMBER: _ClassVar[int]
    client: str
    letter_key: bytes
    mask_key: bytes
    seed_sha256: bytes
    certificate: bytes
    signature: bytes
    min_cohort: int
    def __init__(self, client: _Optional[str] = ..., letter_key: _Optional[bytes] = ..., mask_key: _Optional[bytes] = ..., seed_sha256: _Optional[bytes] = ..., certificate: _Optional[bytes] = ..., signature: _Optional[bytes] = ..., min_cohort: _Optional[int] = ...) -> None: ...

class Share(_message.Message):
    __slots__ = ("sum", "cohort_size", "neighbours", "knows_min_cohort")
    SUM_FIELD_NUMBER: _ClassVar[int]
    COHORT_SIZE_FIELD_NUMBER: _ClassVar[int]
    NEIGHBOURS_FIELD_NUMBER: _ClassVar[int]
    KNOWS_MIN_COHORT_FIELD_NUMBER: _ClassVar[int]
    sum: SumId
    cohort_size: int
    neighbours: _containers.RepeatedCompositeFieldContainer[Keys]
    knows_min_cohort: bool
    def __init__(self, sum: _Optional[_Union[SumId, _Mapping]] = ..., cohort_size: _Optional[int] = ..., neighbours: _Optional[_Iterable[_Union[Keys, _Mapping]]] = ..., knows_min_cohort: bool = ...) -> None: ...

class Letters(_message.Message):
    __slots__ = ("sealed",)
    class SealedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    SEALED_FIELD_NUMBER: _ClassVar[int]
    sealed: _containers.ScalarMap[str, bytes]
    def __init__(self, sealed: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class Unmask(_message.Message):
    __slots__ = ("sum", "survivors", "dropped", "survivor_count")
    SUM_FIELD_NUMBER: _ClassVar[int]
    SURVIVORS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    SURVIVOR_COUNT_FIELD_NUMBER: _ClassVar[int]
    sum: SumId
    survivors: _containers.RepeatedScalarFieldContainer[str]
    dropped: _containers.RepeatedScalarFieldContainer[str]
    survivor_count: int
    def __init__(self, sum: _Optional[_Union[SumId, _Mapping]] = ..., survivors: _Optional[_Iterable[str]] = ..., dropped: _Optional[_Iterable[str]] = ..., survivor_count: _Optional[int] = ...) -> None: ...

class Shares(_message.Message):
    __slots__ = ("by_owner", "seed")
    class ByOwnerEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    BY_OWNER_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    by_owner: _containers.ScalarMap[str, bytes]
    seed: bytes
    def __init__(self, by_owner: _Optional[_Mapping[str, bytes]] = ..., seed: _Optional[bytes] = ...) -> None: ...

class Wanted(_message.Message):
    __slots__ = ("contract", "task", "held")
    CONTRACT_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    contract: str
    task: str
    held: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, contract: _Optional[str] = ..., task: _Optional[str] = ..., held: _Optional[_Iterable[int]] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("head", "data")
    HEAD_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    head: Head
    data: bytes
    def __init__(self, head: _Optional[_Union[Head, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Head(_message.Message):
    __slots__ = ("task", "payload_bytes", "failure")
    TASK_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    task: str
    payload_bytes: int
    failure: Failure
    def __init__(self, task: _Optional[str] = ..., payload_bytes: _Optional[int] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("type", "rule", "place", "message", "traceback", "is_pending")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    RULE_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    IS_PENDING_FIELD_NUMBER: _ClassVar[int]
    type: str
    rule: str
    place: str
    message: str
    traceback: str
    is_pending: bool
    def __init__(self, type: _Optional[str] = ..., rule: _Optional[str] = ..., place: _Optional[str] = ..., message: _Optional[str] = ..., traceback: _Optional[str] = ..., is_pending: bool = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("verdict", "reason")
    class Verdict(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        VERDICT_UNSPECIFIED: _ClassVar[Receipt.Verdict]
        VERDICT_TAKEN: _ClassVar[Receipt.Verdict]
        VERDICT_REPEATED: _ClassVar[Receipt.Verdict]
        VERDICT_STALE: _ClassVar[Receipt.Verdict]
        VERDICT_REFUSED: _ClassVar[Receipt.Verdict]
    VERDICT_UNSPECIFIED: Receipt.Verdict
    VERDICT_TAKEN: Receipt.Verdict
    VERDICT_REPEATED: Receipt.Verdict
    VERDICT_STALE: Receipt.Verdict
    VERDICT_REFUSED: Receipt.Verdict
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    verdict: Receipt.Verdict
    reason: str
    def __init__(self, verdict: _Optional[_Union[Receipt.Verdict, str]] = ..., reason: _Optional[str] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("clients", "rounds_started", "rounds_finished", "bytes_down", "bytes_up", "incidents", "studies", "warnings")
    class Client(_message.Message):
        __slots__ = ("id", "is_connected", "is_working", "answers", "failures", "bytes_down", "bytes_up", "state", "reason", "certificate_ends")
        ID_FIELD_NUMBER: _ClassVar[int]
        IS_CONNECTED_FIELD_NUMBER: _ClassVar[int]
        IS_WORKING_FIELD_NUMBER: _ClassVar[int]
        ANSWERS_FIELD_NUMBER: _ClassVar[int]
        FAILURES_FIELD_NUMBER: _ClassVar[int]
        BYTES_DOWN_FIELD_NUMBER: _ClassVar[int]
        BYTES_UP_FIELD_NUMBER: _ClassVar[int]
        STATE_FIELD_NUMBER: _ClassVar[int]
        REASON_FIELD_NUMBER: _ClassVar[int]
        CERTIFICATE_ENDS_FIELD_NUMBER: _ClassVar[int]
        id: str
        is_connected: bool
        is_working: bool
        answers: int
        failures: int
        bytes_down: int
        bytes_up: int
        state: str
        reason: str
        certificate_ends: int
        def __init__(self, id: _Optional[str] = ..., is_connected: bool = ..., is_working: bool = ..., answers: _Optional[int] = ..., failures: _Optional[int] = ..., bytes_down: _Optional[int] = ..., bytes_up: _Optional[int] = ..., state: _Optional[str] = ..., reason: _Optional[str] = ..., certificate_ends: _Optional[int] = ...) -> None: ...
    class Incident(_message.Message):
        __slots__ = ("client", "round", "type", "message", "study")
        CLIENT_FIELD_NUMBER: _ClassVar[int]
        ROUND_FIELD_NUMBER: _ClassVar[int]
        TYPE_FIELD_NUMBER: _ClassVar[int]
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        STUDY_FIELD_NUMBER: _ClassVar[int]
        client: str
        round: int
        type: str
        message: str
        study: str
        def __init__(self, client: _Optional[str] = ..., round: _Optional[int] = ..., type: _Optional[str] = ..., message: _Optional[str] = ..., study: _Optional[str] = ...) -> None: ...
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_STARTED_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FINISHED_FIELD_NUMBER: _ClassVar[int]
    BYTES_DOWN_FIELD_NUMBER: _ClassVar[int]
    BYTES_UP_FIELD_NUMBER: _ClassVar[int]
    INCIDENTS_FIELD_NUMBER: _ClassVar[int]
    STUDIES_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    clients: _containers.RepeatedCompositeFieldContainer[Status.Client]
    rounds_started: int
    rounds_finished: int
    bytes_down: int
    bytes_up: int
    incidents: _containers.RepeatedCompositeFieldContainer[Status.Incident]
    studies: _containers.RepeatedCompositeFieldContainer[StudyStatus]
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, clients: _Optional[_Iterable[_Union[Status.Client, _Mapping]]] = ..., rounds_started: _Optional[int] = ..., rounds_finished: _Optional[int] = ..., bytes_down: _Optional[int] = ..., bytes_up: _Optional[int] = ..., incidents: _Optional[_Iterable[_Union[Status.Incident, _Mapping]]] = ..., studies: _Optional[_Iterable[_Union[StudyStatus, _Mapping]]] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class StudyStatus(_message.Message):
    __slots__ = ("id", "name", "analyst", "state", "reason", "round", "target", "metrics", "undecided", "is_submitted")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ANALYST_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    UNDECIDED_FIELD_NUMBER: _ClassVar[int]
    IS_SUBMITTED_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    analyst: str
    state: str
    reason: str
    round: int
    target: int
    metrics: _containers.ScalarMap[str, float]
    undecided: _containers.RepeatedScalarFieldContainer[str]
    is_submitted: bool
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., analyst: _Optional[str] = ..., state: _Optional[str] = ..., reason: _Optional[str] = ..., round: _Optional[int] = ..., target: _Optional[int] = ..., metrics: _Optional[_Mapping[str, float]] = ..., undecided: _Optional[_Iterable[str]] = ..., is_submitted: bool = ...) -> None: ...
