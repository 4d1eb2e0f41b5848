"""Turns an options dataclass into a command: absl flags, --help, and errors without tracebacks.

Each field made with `option` is one flag, typed by its annotation. Every command has flag values
of its own, so commands can be imported side by side and no other code can read them.
"""

import atexit
import dataclasses
import gc
import math
import os
import sys
import types
import typing
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any, Literal, NoReturn, TypeVar

from absl import flags

from beam_pipelines.core.base.processes import OBJECTS_BETWEEN_COLLECTIONS
from beam_pipelines.errors import UserError

OptionsT = TypeVar("OptionsT", bound="Options")


_DEFINE = {
    str: flags.DEFINE_string,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    bool: flags.DEFINE_boolean,
}


def option(
    help: str,
    default: Any = dataclasses.MISSING,
    *,
    minimum: float = -math.inf,
    maximum: float = math.inf,
) -> Any:
    """A field that is also a flag. With no default it is required; a Sequence is repeatable."""
    metadata = {"help": help, "minimum": minimum, "maximum": maximum}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Base of every command's options. The checks run here, so Python callers get them too."""

    def __post_init__(self) -> None:
        for field, kind in _flag_fields(type(self)):
            value = getattr(self, field.name)
            if value is None:
                continue
            if isinstance(value, os.PathLike):
                value = os.fspath(value)
            if typing.get_origin(kind) is Sequence:
                value = (value,) if isinstance(value, str) else tuple(map(os.fspath, value))
            _check(field, kind, value)
            object.__setattr__(self, field.name, value)


def parse(kind: type[OptionsT], argv: Sequence[str], *, rest: str | None = None) -> OptionsT:
    """Reads `argv`. Unknown flags are errors, unless `rest` names the field that takes them."""
    values = _define(kind)
    try:
        _, *unknown = values(["", *_find_recipes(argv)], known_only=rest is not None)
    except flags.Error as error:
        raise UserError(f"{str(error).rstrip('.')}. See --help.") from None
    if unknown and rest is None:
        raise UserError(f"Unexpected argument {unknown[0]!r}. Write flags as --name=value.")
    given = {name: values[name].value for name in values if values[name].present}
    for field, _ in _flag_fields(kind):
        if field.default is dataclasses.MISSING and field.name not in given:
            raise UserError(f"--{field.name} is required. {field.metadata['help']}")
    return kind(**given, **({rest: tuple(unknown)} if rest else {}))


def run(
    kind: type[OptionsT], job: Callable[[OptionsT], object], *, rest: str | None = None
) -> NoReturn:
    """Runs `job` as this process's command. The docstring of `kind` opens its --help."""
    argv = sys.argv[1:]
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # Or the exit spends a second on collecting what was imported.
    try:
        if {"--help", "-h", "-help", "--helpshort", "--helpfull"} & set(argv):
            print(_help(kind))
        else:
            job(parse(kind, argv, rest=rest))
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` has seen enough; Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: There is not enough memory. The same command goes on once there is.")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    gc.freeze()  # Or Python would look through everything once more as it exits.
    sys.exit(0)


def _flag_fields(kind: type[Options]) -> list[tuple[dataclasses.Field, Any]]:
    """Each field that is a flag, with its type less any `| None`."""
    found = []
    hints = typing.get_type_hints(kind)
    for field in dataclasses.fields(kind):
        hint = hints[field.name]
        if typing.get_origin(hint) in (types.UnionType, typing.Union):
            hint = typing.get_args(hint)[0]
        if "help" in field.metadata:
            found.append((field, hint))
    return found


def _check(field: dataclasses.Field, kind: Any, value: Any) -> None:
    low, high = field.metadata["minimum"], field.metadata["maximum"]
    if typing.get_origin(kind) is Literal and value not in typing.get_args(kind):
        choices = ", ".join(typing.get_args(kind))
        raise UserError(f"--{field.name}={value} must be one of: {choices}.")
    if kind in (int, float) and not (low <= value <= high and math.isfinite(value)):
        bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise UserError(f"--{field.name}={value} must be {bounds}.")
    if value == "" and field.default is dataclasses.MISSING:
        raise UserError(f"--{field.name} is empty. {field.metadata['help']}")


def _define(kind: type[Options]) -> flags.FlagValues:
    values = flags.FlagValues()
    for field, hint in _flag_fields(kind):
        default = None if field.default in (dataclasses.MISSING, ()) else field.default
        text = field.metadata["help"]
        if typing.get_origin(hint) is Literal:
            flags.DEFINE_enum(field.name, default, typing.get_args(hint), text, values)
        elif typing.get_origin(hint) is Sequence:
            flags.DEFINE_multi_string(field.name, default, text, values)
        else:
            _DEFINE[hint](field.name, default, text, flag_values=values)
    return values


def _find_recipes(argv: Sequence[str]) -> list[str]:
    """Lets --flagfile name a packaged recipe, which has no handy path once installed."""
    recipes = resources.files("configs") / "recipes"
    found = []
    for before, argument in zip(["", *argv], argv, strict=False):
        prefix = "--flagfile=" if argument.startswith("--flagfile=") else ""
        if prefix or before == "--flagfile":
            name = argument.removeprefix(prefix)
            recipe = recipes / f"{name.removesuffix('.flags')}.flags"
            if not os.path.exists(name) and recipe.is_file():
                argument = f"{prefix}{recipe}"
        found.append(argument)
    return found


def _help(kind: type[Options]) -> str:
    lines = [flags.doc_to_help(kind.__doc__ or ""), ""]
    for field, hint in _flag_fields(kind):
        if hint is bool:
            usage = f"--[no]{field.name}"
        elif typing.get_origin(hint) is Literal:
            usage = f"--{field.name}={'|'.join(typing.get_args(hint))}"
        else:
            usage = f"--{field.name}"
        if field.default is dataclasses.MISSING:
            usage += "  (required)"
        elif field.default not in (None, ()):
            usage += f"  (default: {field.default})"
        lines += [usage, flags.text_wrap(field.metadata["help"], 100, indent="    ")]
    lines += ["--flagfile", "    A file of flags, one a line, or the name of a packaged recipe."]
    return "\n".join(lines)
