from fedcontract.deploy import federation_pb2 as _federation_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StudyId(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class Upload(_message.Message):
    __slots__ = ("head", "data")
    HEAD_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    head: Submission
    data: bytes
    def __init__(self, head: _Optional[_Union[Submission, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Submission(_message.Message):
    __slots__ = ("key", "training")
    KEY_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    training: Training
    def __init__(self, key: _Optional[bytes] = ..., training: _Optional[_Union[Training, _Mapping]] = ...) -> None: ...

class Training(_message.Message):
    __slots__ = ("name", "process", "evaluation", "weight_names", "keep_every", "schema", "data_set", "evaluation_data_set", "batch_size", "shuffle", "sites", "quorum", "min_clients", "rounds", "clients_per_round", "sampling", "sampling_rate", "seed", "evaluate_every", "raise_if_all_fail", "delta", "max_epsilon", "privacy_spent")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_NAMES_FIELD_NUMBER: _ClassVar[int]
    KEEP_EVERY_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    DATA_SET_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_DATA_SET_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    QUORUM_FIELD_NUMBER: _ClassVar[int]
    MIN_CLIENTS_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_PER_ROUND_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_RATE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    EVALUATE_EVERY_FIELD_NUMBER: _ClassVar[int]
    RAISE_IF_ALL_FAIL_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    MAX_EPSILON_FIELD_NUMBER: _ClassVar[int]
    PRIVACY_SPENT_FIELD_NUMBER: _ClassVar[int]
    name: str
    process: Process
    evaluation: Process
    weight_names: str
    keep_every: int
    schema: str
    data_set: str
    evaluation_data_set: str
    batch_size: int
    shuffle: bool
    sites: _containers.RepeatedScalarFieldContainer[str]
    quorum: float
    min_clients: int
    rounds: int
    clients_per_round: int
    sampling: str
    sampling_rate: float
    seed: int
    evaluate_every: int
    raise_if_all_fail: bool
    delta: float
    max_epsilon: float
    privacy_spent: str
    def __init__(self, name: _Optional[str] = ..., process: _Optional[_Union[Process, _Mapping]] = ..., evaluation: _Optional[_Union[Process, _Mapping]] = ..., weight_names: _Optional[str] = ..., keep_every: _Optional[int] = ..., schema: _Optional[str] = ..., data_set: _Optional[str] = ..., evaluation_data_set: _Optional[str] = ..., batch_size: _Optional[int] = ..., shuffle: bool = ..., sites: _Optional[_Iterable[str]] = ..., quorum: _Optional[float] = ..., min_clients: _Optional[int] = ..., rounds: _Optional[int] = ..., clients_per_round: _Optional[int] = ..., sampling: _Optional[str] = ..., sampling_rate: _Optional[float] = ..., seed: _Optional[int] = ..., evaluate_every: _Optional[int] = ..., raise_if_all_fail: bool = ..., delta: _Optional[float] = ..., max_epsilon: _Optional[float] = ..., privacy_spent: _Optional[str] = ...) -> None: ...

class Process(_message.Message):
    __slots__ = ("contract_bytes", "privacy", "release_statistics", "release_reports")
    CONTRACT_BYTES_FIELD_NUMBER: _ClassVar[int]
    PRIVACY_FIELD_NUMBER: _ClassVar[int]
    RELEASE_STATISTICS_FIELD_NUMBER: _ClassVar[int]
    RELEASE_REPORTS_FIELD_NUMBER: _ClassVar[int]
    contract_bytes: _containers.RepeatedScalarFieldContainer[int]
    privacy: Mechanism
    release_statistics: bool
    release_reports: bool
    def __init__(self, contract_bytes: _Optional[_Iterable[int]] = ..., privacy: _Optional[_Union[Mechanism, _Mapping]] = ..., release_statistics: bool = ..., release_reports: bool = ...) -> None: ...

class Mechanism(_message.Message):
    __slots__ = ("noise_multiplier", "clients_per_round", "clip")
    NOISE_MULTIPLIER_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_PER_ROUND_FIELD_NUMBER: _ClassVar[int]
    CLIP_FIELD_NUMBER: _ClassVar[int]
    noise_multiplier: float
    clients_per_round: float
    clip: float
    def __init__(self, noise_multiplier: _Optional[float] = ..., clients_per_round: _Optional[float] = ..., clip: _Optional[float] = ...) -> None: ...

class Following(_message.Message):
    __slots__ = ("id", "after", "only_past")
    ID_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    ONLY_PAST_FIELD_NUMBER: _ClassVar[int]
    id: str
    after: int
    only_past: bool
    def __init__(self, id: _Optional[str] = ..., after: _Optional[int] = ..., only_past: bool = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("data", "status", "privacy_spent")
    DATA_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    PRIVACY_SPENT_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    status: _federation_pb2.StudyStatus
    privacy_spent: str
    def __init__(self, data: _Optional[bytes] = ..., status: _Optional[_Union[_federation_pb2.StudyStatus, _Mapping]] = ..., privacy_spent: _Optional[str] = ...) -> None: ...

class ModelWanted(_message.Message):
    __slots__ = ("id", "round", "as_npz")
    ID_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    AS_NPZ_FIELD_NUMBER: _ClassVar[int]
    id: str
    round: int
    as_npz: bool
    def __init__(self, id: _Optional[str] = ..., round: _Optional[int] = ..., as_npz: bool = ...) -> None: ...

class Download(_message.Message):
    __slots__ = ("head", "data")
    HEAD_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    head: ModelFile
    data: bytes
    def __init__(self, head: _Optional[_Union[ModelFile, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class ModelFile(_message.Message):
    __slots__ = ("round", "weight_names", "sha256")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_NAMES_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    round: int
    weight_names: str
    sha256: str
    def __init__(self, round: _Optional[int] = ..., weight_names: _Optional[str] = ..., sha256: _Optional[str] = ...) -> None: ...
