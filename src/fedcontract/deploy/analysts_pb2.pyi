from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Nothing(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Greeting(_message.Message):
    __slots__ = ("analyst",)
    ANALYST_FIELD_NUMBER: _ClassVar[int]
    analyst: str
    def __init__(self, analyst: _Optional[str] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("question", "data", "go_on")
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    GO_ON_FIELD_NUMBER: _ClassVar[int]
    question: Question
    data: bytes
    go_on: Nothing
    def __init__(self, question: _Optional[_Union[Question, _Mapping]] = ..., data: _Optional[bytes] = ..., go_on: _Optional[_Union[Nothing, _Mapping]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("waiting", "repeat", "answer", "data")
    WAITING_FIELD_NUMBER: _ClassVar[int]
    REPEAT_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    waiting: str
    repeat: Nothing
    answer: Answer
    data: bytes
    def __init__(self, waiting: _Optional[str] = ..., repeat: _Optional[_Union[Nothing, _Mapping]] = ..., answer: _Optional[_Union[Answer, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Question(_message.Message):
    __slots__ = ("study", "reading", "payload_bytes", "roll", "whole", "ready", "wait_for", "call", "progress", "model", "close")
    STUDY_FIELD_NUMBER: _ClassVar[int]
    READING_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    ROLL_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    WAIT_FOR_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    study: Study
    reading: Reading
    payload_bytes: int
    roll: Nothing
    whole: Whole
    ready: Nothing
    wait_for: WaitFor
    call: Call
    progress: Progress
    model: Model
    close: Nothing
    def __init__(self, study: _Optional[_Union[Study, _Mapping]] = ..., reading: _Optional[_Union[Reading, _Mapping]] = ..., payload_bytes: _Optional[int] = ..., roll: _Optional[_Union[Nothing, _Mapping]] = ..., whole: _Optional[_Union[Whole, _Mapping]] = ..., ready: _Optional[_Union[Nothing, _Mapping]] = ..., wait_for: _Optional[_Union[WaitFor, _Mapping]] = ..., call: _Optional[_Union[Call, _Mapping]] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., model: _Optional[_Union[Model, _Mapping]] = ..., close: _Optional[_Union[Nothing, _Mapping]] = ...) -> None: ...

class Study(_message.Message):
    __slots__ = ("key", "name", "schema", "quorum", "min_clients", "expects")
    KEY_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    QUORUM_FIELD_NUMBER: _ClassVar[int]
    MIN_CLIENTS_FIELD_NUMBER: _ClassVar[int]
    EXPECTS_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    name: str
    schema: str
    quorum: float
    min_clients: int
    expects: Sites
    def __init__(self, key: _Optional[bytes] = ..., name: _Optional[str] = ..., schema: _Optional[str] = ..., quorum: _Optional[float] = ..., min_clients: _Optional[int] = ..., expects: _Optional[_Union[Sites, _Mapping]] = ...) -> None: ...

class Reading(_message.Message):
    __slots__ = ("data_set", "batch_size", "shuffle")
    DATA_SET_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    data_set: str
    batch_size: int
    shuffle: bool
    def __init__(self, data_set: _Optional[str] = ..., batch_size: _Optional[int] = ..., shuffle: bool = ...) -> None: ...

class Sites(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, ids: _Optional[_Iterable[str]] = ...) -> None: ...

class Whole(_message.Message):
    __slots__ = ("present",)
    PRESENT_FIELD_NUMBER: _ClassVar[int]
    present: Sites
    def __init__(self, present: _Optional[_Union[Sites, _Mapping]] = ...) -> None: ...

class WaitFor(_message.Message):
    __slots__ = ("count", "sites", "timeout_seconds")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    count: int
    sites: Sites
    timeout_seconds: float
    def __init__(self, count: _Optional[int] = ..., sites: _Optional[_Union[Sites, _Mapping]] = ..., timeout_seconds: _Optional[float] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("contract", "contract_bytes", "cohort", "absent", "seed", "argument", "round", "held")
    CONTRACT_FIELD_NUMBER: _ClassVar[int]
    CONTRACT_BYTES_FIELD_NUMBER: _ClassVar[int]
    COHORT_FIELD_NUMBER: _ClassVar[int]
    ABSENT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    ARGUMENT_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    contract: str
    contract_bytes: int
    cohort: Sites
    absent: Sites
    seed: int
    argument: Value
    round: Round
    held: _containers.RepeatedCompositeFieldContainer[State]
    def __init__(self, contract: _Optional[str] = ..., contract_bytes: _Optional[int] = ..., cohort: _Optional[_Union[Sites, _Mapping]] = ..., absent: _Optional[_Union[Sites, _Mapping]] = ..., seed: _Optional[int] = ..., argument: _Optional[_Union[Value, _Mapping]] = ..., round: _Optional[_Union[Round, _Mapping]] = ..., held: _Optional[_Iterable[_Union[State, _Mapping]]] = ...) -> None: ...

class Round(_message.Message):
    __slots__ = ("is_private", "has_fixed_size", "may_be_empty")
    IS_PRIVATE_FIELD_NUMBER: _ClassVar[int]
    HAS_FIXED_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAY_BE_EMPTY_FIELD_NUMBER: _ClassVar[int]
    is_private: bool
    has_fixed_size: bool
    may_be_empty: bool
    def __init__(self, is_private: bool = ..., has_fixed_size: bool = ..., may_be_empty: bool = ...) -> None: ...

class State(_message.Message):
    __slots__ = ("site", "token")
    SITE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    site: str
    token: str
    def __init__(self, site: _Optional[str] = ..., token: _Optional[str] = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ("members", "frozen", "left_out")
    class FrozenEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    FROZEN_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    members: _containers.RepeatedCompositeFieldContainer[Member]
    frozen: _containers.ScalarMap[int, str]
    left_out: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, members: _Optional[_Iterable[_Union[Member, _Mapping]]] = ..., frozen: _Optional[_Mapping[int, str]] = ..., left_out: _Optional[_Iterable[int]] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("sent", "data", "state")
    SENT_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    sent: Nothing
    data: Nothing
    state: str
    def __init__(self, sent: _Optional[_Union[Nothing, _Mapping]] = ..., data: _Optional[_Union[Nothing, _Mapping]] = ..., state: _Optional[str] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("round", "target", "metrics")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    ROUND_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    round: int
    target: int
    metrics: _containers.ScalarMap[str, float]
    def __init__(self, round: _Optional[int] = ..., target: _Optional[int] = ..., metrics: _Optional[_Mapping[str, float]] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("file_name", "round", "sites")
    FILE_NAME_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    file_name: str
    round: int
    sites: Sites
    def __init__(self, file_name: _Optional[str] = ..., round: _Optional[int] = ..., sites: _Optional[_Union[Sites, _Mapping]] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("error", "is_lacking", "roll", "result", "payload_bytes", "attendance", "reached")
    ERROR_FIELD_NUMBER: _ClassVar[int]
    IS_LACKING_FIELD_NUMBER: _ClassVar[int]
    ROLL_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    ATTENDANCE_FIELD_NUMBER: _ClassVar[int]
    REACHED_FIELD_NUMBER: _ClassVar[int]
    error: Error
    is_lacking: bool
    roll: Roll
    result: Value
    payload_bytes: int
    attendance: Attendance
    reached: Sites
    def __init__(self, error: _Optional[_Union[Error, _Mapping]] = ..., is_lacking: bool = ..., roll: _Optional[_Union[Roll, _Mapping]] = ..., result: _Optional[_Union[Value, _Mapping]] = ..., payload_bytes: _Optional[int] = ..., attendance: _Optional[_Union[Attendance, _Mapping]] = ..., reached: _Optional[_Union[Sites, _Mapping]] = ...) -> None: ...

class Roll(_message.Message):
    __slots__ = ("present", "reasons", "columns", "min_cohort")
    class ReasonsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class ColumnsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Order
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Order, _Mapping]] = ...) -> None: ...
    PRESENT_FIELD_NUMBER: _ClassVar[int]
    REASONS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    MIN_COHORT_FIELD_NUMBER: _ClassVar[int]
    present: _containers.RepeatedScalarFieldContainer[str]
    reasons: _containers.ScalarMap[str, str]
    columns: _containers.MessageMap[str, Order]
    min_cohort: int
    def __init__(self, present: _Optional[_Iterable[str]] = ..., reasons: _Optional[_Mapping[str, str]] = ..., columns: _Optional[_Mapping[str, Order]] = ..., min_cohort: _Optional[int] = ...) -> None: ...

class Order(_message.Message):
    __slots__ = ("digest", "text")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    digest: str
    text: str
    def __init__(self, digest: _Optional[str] = ..., text: _Optional[str] = ...) -> None: ...

class Attendance(_message.Message):
    __slots__ = ("failures", "bytes_down", "bytes_up")
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    BYTES_DOWN_FIELD_NUMBER: _ClassVar[int]
    BYTES_UP_FIELD_NUMBER: _ClassVar[int]
    failures: _containers.RepeatedCompositeFieldContainer[Failure]
    bytes_down: int
    bytes_up: int
    def __init__(self, failures: _Optional[_Iterable[_Union[Failure, _Mapping]]] = ..., bytes_down: _Optional[int] = ..., bytes_up: _Optional[int] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("site", "error")
    SITE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    site: str
    error: Error
    def __init__(self, site: _Optional[str] = ..., error: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("type", "message", "rule", "place", "failures", "cause", "traceback")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    RULE_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    type: str
    message: str
    rule: str
    place: str
    failures: _containers.RepeatedCompositeFieldContainer[Failure]
    cause: Error
    traceback: str
    def __init__(self, type: _Optional[str] = ..., message: _Optional[str] = ..., rule: _Optional[str] = ..., place: _Optional[str] = ..., failures: _Optional[_Iterable[_Union[Failure, _Mapping]]] = ..., cause: _Optional[_Union[Error, _Mapping]] = ..., traceback: _Optional[str] = ...) -> None: ...
