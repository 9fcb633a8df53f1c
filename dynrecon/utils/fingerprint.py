"""A hash of any Python object, including what its functions depend on, that is equal in every process."""

import dis
import functools
import hashlib
import importlib
import importlib.util
import io
import site
import sys
import sysconfig
import threading
import types
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dynrecon.utils import storage

_PICKLE_PROTOCOL = 4
_SCALAR_TYPES = type(None), bool, int, float, complex, str, bytes, types.EllipsisType, types.NotImplementedType
_RESOURCE_TYPES = io.IOBase, type(threading.Lock()), type(threading.RLock())  # their state does not define a run
_DESCRIPTOR_TYPES = types.GetSetDescriptorType, types.MemberDescriptorType
_GLOBAL_LOAD_NAMES = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"
_IGNORED_MEMBER_NAMES = "_abc_impl", "__annotate_func__", "__annotate__"


def compute_object_digest(value: object) -> str:
    """Return a hash of `value`'s contents.

    A user's function contributes its code, constants, defaults, closure and the globals that it reads, recursively.
    Installed libraries are identified by name. Memory addresses, file names and line numbers do not contribute.
    """
    return _Hasher().compute_digest(value).hex()


@functools.cache
def _get_library_directories() -> list[Path]:
    directories = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return [*(Path(directory).resolve() for directory in directories), Path(__file__).resolve().parents[1]]


def _is_library_file(path: str | None) -> bool:
    if path is None or path in ("built-in", "frozen"):
        return True
    return any(Path(path).resolve().is_relative_to(directory) for directory in _get_library_directories())


def _is_library_module(module: types.ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return False
    return _is_library_file(vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None))


def _iterate_instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_instructions(constant)


def _import_user_modules(name: str) -> list[types.ModuleType]:
    """Return the module of an import statement inside a function, unless it is a library or does not exist."""
    try:
        specification = importlib.util.find_spec(name)
    except ImportError, ValueError:
        return []
    if specification is None or _is_library_file(specification.origin):
        return []
    return [importlib.import_module(name)]


def _select_members(value: Any, names: set[str], parents: tuple[Any, ...] = ()) -> Any:
    """Reduce a user's module to its members in `names`. Return any other `value` unchanged."""
    if not isinstance(value, types.ModuleType) or _is_library_module(value):
        return value
    names_to_select = [] if value in parents else sorted(names & vars(value).keys())
    return {name: _select_members(vars(value)[name], names, (*parents, value)) for name in names_to_select}


def _get_function_parts(function: types.FunctionType) -> list[Any]:
    closure = []
    for cell in function.__closure__ or ():
        try:
            closure.append(cell.cell_contents)
        except ValueError:  # the variable is not yet assigned
            closure.append(None)
    parts = [function.__code__, function.__defaults__, function.__kwdefaults__, vars(function)]
    if _is_library_module(sys.modules.get(function.__globals__.get("__name__", ""))):
        return [function.__module__, function.__qualname__, *parts, closure]
    instructions = list(_iterate_instructions(function.__code__))
    names = {instruction.argval for instruction in instructions if isinstance(instruction.argval, str)}
    dependencies = closure
    for instruction in instructions:
        if instruction.opname in _GLOBAL_LOAD_NAMES:
            dependencies.append(function.__globals__.get(instruction.argval))
        elif instruction.opname == "IMPORT_NAME":
            dependencies += _import_user_modules(instruction.argval)
    return parts + [_select_members(dependency, names) for dependency in dependencies]


def _get_namespace_members(namespace: type | types.ModuleType) -> dict[str, Any]:
    """Return the members that a user defined. Python's own entries include line numbers and caches."""
    return {
        name: member
        for name, member in sorted(vars(namespace).items())
        if name not in _IGNORED_MEMBER_NAMES and (not name.startswith("__") or callable(member))
    }


def _iterate_array_parts(array: Any) -> Iterator[Any]:
    yield str(array.dtype), tuple(array.shape)
    if array.dtype.hasobject or not array.shape:
        yield np.asarray(array).tolist()
    else:
        yield from (hashlib.sha256(chunk.tobytes()).digest() for _, chunk in storage.iterate_chunks(array))


def _get_tensor_parts(tensor: torch.Tensor) -> list[Any]:
    values = tensor.detach().to_dense().resolve_conj().cpu().contiguous()
    return [str(tensor.dtype), tuple(tensor.shape), values.flatten().view(torch.uint8).numpy()]


def _get_instance_parts(value: Any) -> Iterable[Any]:
    """Return the class and the state of `value`, as pickle would store them."""
    attributes = getattr(value, "__dict__", {})
    if "__wrapped__" in attributes:  # a caching or compiling decorator, whose own state is not reproducible
        return [type(value), attributes["__wrapped__"]]
    try:
        reduced = value.__reduce_ex__(_PICKLE_PROTOCOL)
    except Exception:  # pickling runs the object's own code, which may raise anything
        if isinstance(getattr(value, "dtype", None), np.dtype) and hasattr(value, "shape"):
            return _iterate_array_parts(value)
        warnings.warn(
            f"The checkpoint cannot inspect an object of type {type(value).__qualname__} that the run refers to. "
            "If that object changes, use another checkpoint path.",
            stacklevel=1,
        )
        return [type(value)]
    if isinstance(reduced, str):
        return [type(value), getattr(value, "__module__", None), reduced]
    return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in reduced)]


class _Hasher:
    def __init__(self) -> None:
        self._digests: dict[int, tuple[object, bytes]] = {}  # the reference keeps the id from being reused

    def compute_digest(self, value: Any) -> bytes:
        if type(value) in _SCALAR_TYPES:
            return hashlib.sha256(repr(value).encode()).digest()
        if id(value) not in self._digests:
            self._digests[id(value)] = value, b"cycle"
            digest = hashlib.sha256()
            for part in self._get_parts(value):
                digest.update(self.compute_digest(part))
            self._digests[id(value)] = value, digest.digest()
        return self._digests[id(value)][1]

    def _get_parts(self, value: Any) -> Iterable[Any]:
        """Return the objects that determine `value`."""
        if type(value) in (list, tuple):
            return value
        if type(value) in (dict, types.MappingProxyType):
            return ["dict", *value.items()]
        if isinstance(value, set | frozenset):  # the order of a set depends on the process's hash seed
            return ["set", *sorted(map(self.compute_digest, value))]
        if isinstance(value, np.ndarray | np.generic):
            return _iterate_array_parts(value)
        if isinstance(value, torch.Tensor):
            return _get_tensor_parts(value)
        if isinstance(value, types.FunctionType):
            return _get_function_parts(value)
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, types.CodeType):
            signature = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
            return [value.co_code, value.co_consts, value.co_names, value.co_exceptiontable, signature]
        if isinstance(value, types.ModuleType):
            return [value.__name__, None if _is_library_module(value) else _get_namespace_members(value)]
        if isinstance(value, type):
            if _is_library_module(sys.modules.get(value.__module__)):
                return [value.__module__, value.__qualname__]
            return [value.__qualname__, value.__bases__, _get_namespace_members(value)]
        if isinstance(value, staticmethod | classmethod):
            return [type(value), value.__func__]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, (*_RESOURCE_TYPES, *_DESCRIPTOR_TYPES)):
            return ["resource"]
        return _get_instance_parts(value)
