"""Holding the API's arguments to their annotations. A value of another type would be misread, not refused:
a dict passes for the list of its keys, and "no" for True.
"""

import functools
import inspect
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import EllipsisType, NoneType, UnionType
from typing import IO, Any, TypeVar, Union, Unpack, cast, get_args, get_origin, get_type_hints

from chio_sandbox.errors import InputError

CALLER = 3  # the stack level of the user's code, seen from a wrapped method

_Class = TypeVar("_Class", bound=type)
_Function = TypeVar("_Function", bound=Callable[..., Any])
_NAMES: dict[object, str] = {os.PathLike: "Path", IO: "file", Iterable: "list", Sequence: "list", Mapping: "dict"}
_members = functools.cache(get_type_hints)


def checked(kind: _Class) -> _Class:
    """Wraps each public method that the class itself defines."""
    for name, member in list(vars(kind).items()):
        if isinstance(member, classmethod):
            setattr(kind, name, classmethod(checking(member.__func__)))
        elif inspect.isfunction(member) and not name.startswith("_"):
            setattr(kind, name, checking(member))
    return kind


def checking(function: _Function) -> _Function:
    signature = inspect.signature(function)
    hints = functools.cache(lambda: get_type_hints(function))  # at the first call, when all its names exist

    @functools.wraps(function)
    def call(*positional: object, **named: object) -> Any:
        bound = signature.bind(*positional, **named)
        for name, value in bound.arguments.items():
            if name in hints():
                bound.arguments[name] = _argument(signature.parameters[name], value, hints()[name])
        return function(*bound.args, **bound.kwargs)

    return cast(_Function, call)


def _argument(parameter: inspect.Parameter, value: Any, hint: Any) -> Any:
    if parameter.kind is parameter.VAR_POSITIONAL:
        return tuple(_conformed(value, Sequence[hint], parameter.name))
    if get_origin(hint) is not Unpack:
        return _conformed(value, hint, parameter.name)
    known = _members(get_args(hint)[0])
    if unknown := sorted(value.keys() - known):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    return {name: _conformed(member, known[name], name) for name, member in value.items()}


def _conformed(value: Any, hint: Any, where: str) -> Any:
    """Collections come back as copies, since looking through an iterator uses it up."""
    fitting = next((each for each in _shapes(hint) if _is_a(value, each[0])), None)
    if fitting is None:
        given = "None" if value is None else f"the {type(value).__name__} {reprlib.repr(value)}"
        wanted = _in_words(hint)
        raise InputError(f"{where}: expected {'an' if wanted[0] in 'iA' else 'a'} {wanted}, not {given}")
    origin, members = fitting
    if origin is Mapping:
        return {
            _conformed(key, members[0], f"a key of {where}"): _conformed(member, members[1], f"{where}[{key!r}]")
            for key, member in value.items()
        }
    if origin in (Iterable, Sequence):
        return [_conformed(member, members[0], f"{where}[{index}]") for index, member in enumerate(value)]
    return value


def _is_a(value: object, kind: Any) -> bool:
    if kind is Any:
        return True
    if kind is IO:
        return hasattr(value, "fileno")
    if kind in (Iterable, Sequence) and isinstance(value, str | bytes | bytearray | Mapping):
        return False
    return isinstance(value, kind) and (kind is bool or not isinstance(value, bool))


@functools.cache
def _shapes(hint: Any) -> list[tuple[Any, tuple[Any, ...]]]:
    """Each choice's class and its members' types. A session checks arguments for every command, so it must be quick."""
    return [(get_origin(each) or each, get_args(each)) for each in _choices(hint)]


def _choices(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _in_words(hint: Any) -> str:
    def name(each: Any) -> str:
        kind = get_origin(each) or each
        if kind in (Iterable, Sequence):
            return f"list of ({inner})" if " " in (inner := _in_words(get_args(each)[0])) else f"list of {inner}"
        return "None" if kind is NoneType else _NAMES.get(kind) or kind.__name__

    *others, last = dict.fromkeys(name(each) for each in _choices(hint) if each is not EllipsisType)
    return f"{', '.join(others)} or {last}" if others else last
