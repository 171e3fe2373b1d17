"""Makes numpy allocate its arrays with Python's raw allocator, which is the C library's.

numpy's default allocator never frees the last 7 buffers of each size under 1 KiB. The sizes of a daemon's batches vary,
so that cache would grow for hours, towards 3.8 MiB. Only numpy's C API can replace an allocator (NEP 49).
"""

import ctypes
from collections.abc import Callable
from ctypes import PYFUNCTYPE, c_char, c_char_p, c_int, c_uint8, c_void_p, py_object
from typing import Any

import numpy as np

ALLOCATOR_NAME = "python_raw"
# Of PyDataMem_SetHandler in numpy's function table, whose indexes never change.
_SET_HANDLER_INDEX = 304
_HANDLER_VERSION = 1
_PYMEM_DOMAIN_RAW = 0
_CAPSULE_NAME = b"mem_handler"


class _Handler(ctypes.Structure):
    """numpy's PyDataMem_Handler."""

    _fields_ = (
        ("name", c_char * 127),
        ("version", c_uint8),
        # A context, malloc, calloc, realloc and free, as in Python's PyMemAllocatorEx. Its free ignores numpy's size.
        ("allocator", c_void_p * 5),
    )


def _get_python_function(name: str, result_type: Any, *argument_types: Any) -> Callable[..., Any]:
    return PYFUNCTYPE(result_type, *argument_types)((name, ctypes.pythonapi))


def install_raw_allocator() -> None:
    """Applies to the arrays that the calling thread creates from now on."""
    get_allocator = _get_python_function("PyMem_GetAllocator", None, c_int, c_void_p)
    create_capsule = _get_python_function("PyCapsule_New", py_object, c_void_p, c_char_p, c_void_p)
    get_capsule_pointer = _get_python_function("PyCapsule_GetPointer", ctypes.POINTER(c_void_p), py_object, c_char_p)

    handler = _Handler(ALLOCATOR_NAME.encode(), _HANDLER_VERSION)
    get_allocator(_PYMEM_DOMAIN_RAW, handler.allocator)
    # A capsule only borrows these, and the interpreter frees the last arrays after this module's globals.
    _get_python_function("Py_IncRef", None, py_object)((handler, _CAPSULE_NAME))
    # The module of a built-in function, which numpy 1 and 2 name differently.
    function_table = get_capsule_pointer(np.empty.__self__._ARRAY_API, None)  # type: ignore[attr-defined]
    set_handler = PYFUNCTYPE(py_object, py_object)(function_table[_SET_HANDLER_INDEX])
    set_handler(create_capsule(ctypes.addressof(handler), _CAPSULE_NAME, None))
