from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Placement(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PLACEMENT_UNSPECIFIED: _ClassVar[Placement]
    PLACEMENT_CLIENTS: _ClassVar[Placement]
    PLACEMENT_SERVER: _ClassVar[Placement]

class Container(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CONTAINER_UNSPECIFIED: _ClassVar[Container]
    CONTAINER_TUPLE: _ClassVar[Container]
    CONTAINER_LIST: _ClassVar[Container]
    CONTAINER_DICT: _ClassVar[Container]
    CONTAINER_ORDERED_DICT: _ClassVar[Container]
PLACEMENT_UNSPECIFIED: Placement
PLACEMENT_CLIENTS: Placement
PLACEMENT_SERVER: Placement
CONTAINER_UNSPECIFIED: Container
CONTAINER_TUPLE: Container
CONTAINER_LIST: Container
CONTAINER_DICT: Container
CONTAINER_ORDERED_DICT: Container

class Computation(_message.Message):
    __slots__ = ("magic", "format_version", "module_size", "module_sha256", "module")
    MAGIC_FIELD_NUMBER: _ClassVar[int]
    FORMAT_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODULE_SIZE_FIELD_NUMBER: _ClassVar[int]
    MODULE_SHA256_FIELD_NUMBER: _ClassVar[int]
    MODULE_FIELD_NUMBER: _ClassVar[int]
    magic: int
    format_version: int
    module_size: int
    module_sha256: bytes
    module: bytes
    def __init__(self, magic: _Optional[int] = ..., format_version: _Optional[int] = ..., module_size: _Optional[int] = ..., module_sha256: _Optional[bytes] = ..., module: _Optional[bytes] = ...) -> None: ...

class Module(_message.Message):
    __slots__ = ("types", "functions")
    TYPES_FIELD_NUMBER: _ClassVar[int]
    FUNCTIONS_FIELD_NUMBER: _ClassVar[int]
    types: _containers.RepeatedCompositeFieldContainer[Type]
    functions: _containers.RepeatedCompositeFieldContainer[Function]
    def __init__(self, types: _Optional[_Iterable[_Union[Type, _Mapping]]] = ..., functions: _Optional[_Iterable[_Union[Function, _Mapping]]] = ...) -> None: ...

class Fields(_message.Message):
    __slots__ = ("names", "container")
    NAMES_FIELD_NUMBER: _ClassVar[int]
    CONTAINER_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    container: Container
    def __init__(self, names: _Optional[_Iterable[str]] = ..., container: _Optional[_Union[Container, str]] = ...) -> None: ...

class Type(_message.Message):
    __slots__ = ("children", "tensor", "struct", "sequence", "function", "federated")
    class Tensor(_message.Message):
        __slots__ = ("dtype", "dimensions", "unknown_rank")
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
        UNKNOWN_RANK_FIELD_NUMBER: _ClassVar[int]
        dtype: str
        dimensions: _containers.RepeatedScalarFieldContainer[int]
        unknown_rank: bool
        def __init__(self, dtype: _Optional[str] = ..., dimensions: _Optional[_Iterable[int]] = ..., unknown_rank: bool = ...) -> None: ...
    class Sequence(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class Function(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class Federated(_message.Message):
        __slots__ = ("placement", "all_equal")
        PLACEMENT_FIELD_NUMBER: _ClassVar[int]
        ALL_EQUAL_FIELD_NUMBER: _ClassVar[int]
        placement: Placement
        all_equal: bool
        def __init__(self, placement: _Optional[_Union[Placement, str]] = ..., all_equal: bool = ...) -> None: ...
    CHILDREN_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    STRUCT_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    FEDERATED_FIELD_NUMBER: _ClassVar[int]
    children: _containers.RepeatedScalarFieldContainer[int]
    tensor: Type.Tensor
    struct: Fields
    sequence: Type.Sequence
    function: Type.Function
    federated: Type.Federated
    def __init__(self, children: _Optional[_Iterable[int]] = ..., tensor: _Optional[_Union[Type.Tensor, _Mapping]] = ..., struct: _Optional[_Union[Fields, _Mapping]] = ..., sequence: _Optional[_Union[Type.Sequence, _Mapping]] = ..., function: _Optional[_Union[Type.Function, _Mapping]] = ..., federated: _Optional[_Union[Type.Federated, _Mapping]] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("dtype", "dimensions", "content", "strings")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    STRINGS_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    dimensions: _containers.RepeatedScalarFieldContainer[int]
    content: bytes
    strings: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, dtype: _Optional[str] = ..., dimensions: _Optional[_Iterable[int]] = ..., content: _Optional[bytes] = ..., strings: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Function(_message.Message):
    __slots__ = ("name", "type", "program", "leaf")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    LEAF_FIELD_NUMBER: _ClassVar[int]
    name: str
    type: int
    program: Program
    leaf: Leaf
    def __init__(self, name: _Optional[str] = ..., type: _Optional[int] = ..., program: _Optional[_Union[Program, _Mapping]] = ..., leaf: _Optional[_Union[Leaf, _Mapping]] = ...) -> None: ...

class Leaf(_message.Message):
    __slots__ = ("kind", "payload")
    KIND_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    kind: str
    payload: bytes
    def __init__(self, kind: _Optional[str] = ..., payload: _Optional[bytes] = ...) -> None: ...

class Program(_message.Message):
    __slots__ = ("nodes", "result")
    NODES_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    result: int
    def __init__(self, nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., result: _Optional[int] = ...) -> None: ...

class Node(_message.Message):
    __slots__ = ("inputs", "parameter", "capture", "constant", "pack", "select", "function", "call", "intrinsic", "arithmetic")
    class Call(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class Intrinsic(_message.Message):
        __slots__ = ("name", "placement", "numbers")
        NAME_FIELD_NUMBER: _ClassVar[int]
        PLACEMENT_FIELD_NUMBER: _ClassVar[int]
        NUMBERS_FIELD_NUMBER: _ClassVar[int]
        name: str
        placement: Placement
        numbers: _containers.RepeatedScalarFieldContainer[float]
        def __init__(self, name: _Optional[str] = ..., placement: _Optional[_Union[Placement, str]] = ..., numbers: _Optional[_Iterable[float]] = ...) -> None: ...
    class Arithmetic(_message.Message):
        __slots__ = ("name", "integers", "text")
        NAME_FIELD_NUMBER: _ClassVar[int]
        INTEGERS_FIELD_NUMBER: _ClassVar[int]
        TEXT_FIELD_NUMBER: _ClassVar[int]
        name: str
        integers: _containers.RepeatedScalarFieldContainer[int]
        text: str
        def __init__(self, name: _Optional[str] = ..., integers: _Optional[_Iterable[int]] = ..., text: _Optional[str] = ...) -> None: ...
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_FIELD_NUMBER: _ClassVar[int]
    CAPTURE_FIELD_NUMBER: _ClassVar[int]
    CONSTANT_FIELD_NUMBER: _ClassVar[int]
    PACK_FIELD_NUMBER: _ClassVar[int]
    SELECT_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    INTRINSIC_FIELD_NUMBER: _ClassVar[int]
    ARITHMETIC_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedScalarFieldContainer[int]
    parameter: int
    capture: int
    constant: Tensor
    pack: Fields
    select: int
    function: int
    call: Node.Call
    intrinsic: Node.Intrinsic
    arithmetic: Node.Arithmetic
    def __init__(self, inputs: _Optional[_Iterable[int]] = ..., parameter: _Optional[int] = ..., capture: _Optional[int] = ..., constant: _Optional[_Union[Tensor, _Mapping]] = ..., pack: _Optional[_Union[Fields, _Mapping]] = ..., select: _Optional[int] = ..., function: _Optional[int] = ..., call: _Optional[_Union[Node.Call, _Mapping]] = ..., intrinsic: _Optional[_Union[Node.Intrinsic, _Mapping]] = ..., arithmetic: _Optional[_Union[Node.Arithmetic, _Mapping]] = ...) -> None: ...
