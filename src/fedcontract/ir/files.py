"""The envelope of a saved computation: its version, and the checks that find damage."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError

from fedcontract.ir import codec, nodes
from fedcontract.ir import computation_pb2 as pb
from fedcontract.ir.leaves import Leaf

FORMAT_VERSION = 1
_MAGIC = 0x46434F4E
_HEADER_SIZE = 53
_MAX_SIZE = 2**31 - 1024  # Protobuf reads no message of 2 GiB or more.
_SIGNATURE = pb.Computation(magic=_MAGIC).SerializeToString()


class FormatError(ValueError):
    """A saved computation cannot be read. The message says why."""


def write(root: nodes.Body) -> pb.Computation:
    """The message that is a computation's file."""
    size = sum(map(_data_size, nodes.bodies_in(root)))
    if size > _MAX_SIZE:
        raise ValueError(
            f"{root.name} holds {size:,} bytes of constants, but a file is limited to 2 GiB. "
            "Pass large arrays as arguments."
        )
    module = codec.encode_module(root).SerializeToString(deterministic=True)
    return pb.Computation(
        magic=_MAGIC,
        format_version=FORMAT_VERSION,
        module_size=len(module),
        module_sha256=hashlib.sha256(module).digest(),
        module=module,
    )


def read(data: bytes) -> nodes.Body:
    """The computation in a file, type-checked again."""
    root = decode(data)
    verify(root)
    return root


def decode(data: bytes) -> nodes.Body:
    """The first half of `read`: programs are type-checked, and leaves are still only bytes."""
    with reading():
        return codec.decode_module(pb.Module.FromString(_unwrap(data)))


def verify(root: nodes.Body) -> None:
    """The second half of `read`: load each leaf into its runtime, and check its declared type."""
    with reading():
        for body in nodes.bodies_in(root):
            if isinstance(body, Leaf):
                body.verify()


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Within the block, an error that a file's content causes is a `FormatError`."""
    try:
        yield
    except FormatError:
        raise
    except DecodeError as error:
        raise FormatError(f"The file is garbled: {error}") from error
    except (TypeError, ValueError, OverflowError) as error:
        raise FormatError(f"The file holds an invalid computation: {error}") from error
    except (LookupError, MemoryError, RecursionError) as error:
        # A leaf's graph may name what it lacks, claim a vast constant, or call itself.
        raise FormatError(f"The file holds an invalid computation: {error!r:.200}") from error


def contents(path: Path) -> bytes:
    """Read a file's bytes, unless it is too large to be a computation."""
    if (size := path.stat().st_size) >= 2**31:
        raise FormatError(f"{path} has {size:,} bytes, but a computation is limited to 2 GiB.")
    return path.read_bytes()


def _data_size(body: nodes.Body) -> int:
    if isinstance(body, nodes.Program):
        return sum(
            node.op.value.nbytes for node in body.nodes if isinstance(node.op, nodes.Constant)
        )
    return len(body.payload)


def _unwrap(data: bytes) -> bytes:
    if not _SIGNATURE.startswith(data[: len(_SIGNATURE)]):
        raise FormatError("The file is garbled, or is not a fedcontract computation.")
    if len(data) < _HEADER_SIZE:
        raise FormatError(f"The file is cut off: it has only {len(data)} bytes.")
    header = pb.Computation.FromString(data[:_HEADER_SIZE])
    if header.format_version > FORMAT_VERSION:
        raise FormatError(
            f"The file has the newer format version {header.format_version}, and this release "
            f"reads up to version {FORMAT_VERSION}. Upgrade fedcontract."
        )
    try:
        module = pb.Computation.FromString(data).module
    except DecodeError:
        module = b""
    is_intact = hashlib.sha256(module).digest() == header.module_sha256
    # The module follows its tag and its length, which takes a byte for every seven bits.
    expected = _HEADER_SIZE + 1 + -(-header.module_size.bit_length() // 7) + header.module_size
    if len(data) < expected and not is_intact:
        raise FormatError(f"The file is cut off: it has {len(data):,} of {expected:,} bytes.")
    if not (is_intact and len(data) == expected and header.format_version):
        raise FormatError("The file is garbled: its content does not match its header.")
    return module
