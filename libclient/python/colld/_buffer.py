"""Finds an array's memory, whichever protocol it offers.

It must be the array's own, and no copy, which would miss what a stream has yet to write.
"""

import ctypes
import math
import sys
from collections.abc import Sequence
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p, py_object
from typing import Any, NamedTuple

from colld._library import DTYPE_BYTES, Error, Status


class Buffer(NamedTuple):
    """Contiguous memory. Every operation takes one in place of an array."""

    address: int
    length: int  # in elements
    dtype: str  # such as "float32"
    writable: bool = True
    owner: object = None  # kept alive while a call uses the memory


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("dimensions", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("offset", c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", c_int32 * 2),
        ("manager", c_void_p * 2),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


class _View(ctypes.Structure):
    """Py_buffer, which is in Python's stable ABI."""

    _fields_ = (("data", c_void_p), ("rest", c_void_p * 10))


_view_get = ctypes.PYFUNCTYPE(c_int32, py_object, POINTER(_View), c_int32)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_view_release = ctypes.PYFUNCTYPE(None, POINTER(_View))(("PyBuffer_Release", ctypes.pythonapi))
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_DLPACK_FP8 = {10: "float8_e4m3", 12: "float8_e5m2"}
_DLPACK_HOSTS = (1, 3, 11)  # plain, and pinned by CUDA or by HIP
_DLPACK_DEFAULT_STREAMS = {2: 1, 13: 1, 10: 0}  # of CUDA's device and managed memory, and HIP's
_DLPACK_READ_ONLY, _DLPACK_COPIED = 1, 2
_INTERFACE_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex", "b": "bool"}
_FORMAT_KINDS = {"bhilqn": "int", "BHILQN": "uint", "efd": "float"}


def _length(shape: Sequence[int], strides: Sequence[int] | None, step: int) -> int:
    length = math.prod(shape)
    for size, stride in zip(shape[::-1], strides[::-1] if strides else (), strict=False):
        if length and size > 1 and stride != step:
            raise ValueError(f"the array is not contiguous: its strides are {tuple(strides or ())}")
        step *= size
    return length


def _from_interface(array: object, interface: dict[str, Any]) -> Buffer:
    code = interface["typestr"]
    kind = _INTERFACE_KINDS.get(code[1])
    if not kind or code[0] == (">" if sys.byteorder == "little" else "<"):
        raise TypeError(f"colld has no type {getattr(array, 'dtype', code)}")
    if interface.get("mask") is not None:
        raise TypeError("colld takes no masked arrays")
    address, read_only = interface["data"]
    length = _length(interface["shape"], interface.get("strides"), int(code[2:]))
    return Buffer(address, length, f"{kind}{8 * int(code[2:])}", not read_only, array)


def _from_cuda_interface(array: Any, stream: int | None) -> Buffer:  # noqa: ANN401
    interface = array.__cuda_array_interface__
    producer = interface.get("stream")
    if producer is not None and producer != (stream or 1):
        error = ctypes.CDLL("libcuda.so.1").cuStreamSynchronize(c_void_p(producer))
        if error:
            raise Error(f"cannot wait for the array's stream: CUDA error {error}", Status.DEVICE)
    return _from_interface(array, interface)


def _export(array: Any, stream: int | None) -> object:  # noqa: ANN401
    """The producer puts its work ahead of the stream that the operation will follow."""
    kind = int(array.__dlpack_device__()[0])
    if kind not in _DLPACK_HOSTS and kind not in _DLPACK_DEFAULT_STREAMS:
        raise TypeError(f"colld cannot use the memory of DLPack's device type {kind}")
    order = {} if kind in _DLPACK_HOSTS else {"stream": stream or _DLPACK_DEFAULT_STREAMS[kind]}
    try:
        return array.__dlpack__(max_version=(1, 0), **order)
    except TypeError:
        return array.__dlpack__(**order)


def _from_dlpack(array: object, stream: int | None) -> Buffer:
    # The capsule is never consumed, so it frees the tensor when the buffer lets go of it.
    capsule = _export(array, stream)
    name = _capsule_name(capsule)
    if name == b"dltensor":
        tensor, flags = _Tensor.from_address(_capsule_pointer(capsule, name)), 0
    else:
        versioned = _VersionedTensor.from_address(_capsule_pointer(capsule, name))
        if versioned.version[0] != 1:
            raise TypeError(f"colld does not know DLPack {versioned.version[0]}")
        tensor, flags = versioned.tensor, versioned.flags
    if flags & _DLPACK_COPIED and stream is not None:
        raise ValueError("the array gives DLPack only a copy, which a stream cannot use")
    kind = _DLPACK_KINDS.get(tensor.code, f"DLPack's {tensor.code}:")
    dtype = _DLPACK_FP8.get(tensor.code, f"{kind}{tensor.bits}")
    strides = tensor.strides[: tensor.dimensions] if tensor.strides else None
    return Buffer(
        (tensor.data or 0) + tensor.offset,
        _length(tensor.shape[: tensor.dimensions], strides, 1),
        dtype if tensor.lanes == 1 else f"{dtype}x{tensor.lanes}",
        not flags & (_DLPACK_READ_ONLY | _DLPACK_COPIED),
        capsule,
    )


def _from_memory(array: Any) -> Buffer:  # noqa: ANN401
    try:
        view = memoryview(array)
    except TypeError:
        raise TypeError(f"a {type(array).__name__} is not an array") from None
    letter = view.format.lstrip("@=<" if sys.byteorder == "little" else "@=>!")
    kinds = [kind for letters, kind in _FORMAT_KINDS.items() if letter in tuple(letters)]
    dtype = f"{kinds[0]}{8 * view.itemsize}" if kinds else f'"{view.format}"'
    length = _length(view.shape or (), view.strides, view.itemsize)
    raw = _View()  # ctypes itself gives the address only of writable memory.
    _view_get(view, raw, 0)
    address = raw.data or 0
    _view_release(raw)
    return Buffer(address, length, dtype, not view.readonly, view)


def _has_own_interface(interface: dict[str, Any]) -> bool:
    """That of a NumPy scalar describes a copy, which it holds under "__ref"."""
    return isinstance(interface.get("data"), tuple) and "__ref" not in interface


def describe(array: object, stream: int | None, *, written: bool = False) -> Buffer:
    if isinstance(array, Buffer):
        buffer = array
    elif _has_own_interface(interface := getattr(array, "__array_interface__", {})):
        buffer = _from_interface(array, interface)
    elif hasattr(array, "__dlpack__"):
        buffer = _from_dlpack(array, stream)
    elif hasattr(array, "__cuda_array_interface__"):
        buffer = _from_cuda_interface(array, stream)
    else:
        buffer = _from_memory(array)
    if buffer.dtype not in DTYPE_BYTES:
        raise TypeError(f"colld has no type {buffer.dtype}")
    if written and not buffer.writable:
        raise ValueError("the array that takes the result is read-only")
    return buffer
