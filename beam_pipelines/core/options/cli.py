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


_PARSERS: dict[type, flags.ArgumentParser] = {
    str: flags.ArgumentParser(),
    int: flags.IntegerParser(),
    float: flags.FloatParser(),
    bool: flags.BooleanParser(),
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
    known_only = rest is not None
    values, unknown = _read_flags(kind, _with_flag_files(argv, _find_recipe), known_only)
    if unknown and rest is None:
        raise UserError(f"Unexpected argument {unknown[0]!r}. Write flags as --name=value.")
    # With its flag files empty, the same command line gives only what the user typed.
    typed, _ = _read_flags(kind, _with_flag_files(argv, lambda _: os.devnull), known_only)
    given: dict[str, Any] = {}
    for field, hint in _flag_fields(kind):
        name = field.name
        if name not in values:
            if field.default is dataclasses.MISSING:
                raise UserError(f"--{name} is required. {field.metadata['help']}")
        elif typing.get_origin(hint) is Sequence:
            given[name] = values[name]
        else:
            given[name] = values[name][-1]
            _check_not_overridden(name, typed.get(name, []), given[name])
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


def _read_flags(
    kind: type[Options], argv: Sequence[str], known_only: bool
) -> tuple[dict[str, Any], list[str]]:
    """Returns a list of all the values of each flag that is given, and the other arguments."""
    values = flags.FlagValues()
    for field, hint in _flag_fields(kind):
        parser: flags.ArgumentParser
        if typing.get_origin(hint) is Literal:
            parser = flags.EnumParser(typing.get_args(hint))
        else:
            parser = _PARSERS[str if typing.get_origin(hint) is Sequence else hint]
        serializer: flags.ArgumentSerializer = flags.ArgumentSerializer()
        flags.DEFINE_multi(parser, serializer, field.name, None, "", values, boolean=hint is bool)
    try:
        _, *unknown = values(["", *argv], known_only=known_only)
    except flags.Error as error:
        raise UserError(f"{str(error).rstrip('.')}. See --help.") from None
    return {name: values[name].value for name in values if values[name].present}, unknown


def _check_not_overridden(name: str, typed: Sequence[object], last: object) -> None:
    """Refuses to drop a value that the user typed. Only a flag file's value may be overridden."""
    distinct = list(dict.fromkeys(map(str, typed)))
    if len(distinct) > 1:
        raise UserError(
            f"--{name} takes one value, and is given both {distinct[0]} and {distinct[1]}. "
            "Leave one out.",
            flag=name,
        )
    if distinct and distinct[0] != str(last):
        raise UserError(
            f"--{name}={distinct[0]} comes before a flag file that has --{name}={last}. "
            "To override the file, put --flagfile first.",
            flag=name,
        )


def _with_flag_files(argv: Sequence[str], path_for: Callable[[str], str]) -> list[str]:
    """Returns the arguments, with `path_for` of its value in place of each --flagfile's value."""
    spellings = ("--flagfile", "-flagfile")
    changed = []
    for before, argument in zip(["", *argv], argv, strict=False):
        flag, equals, value = argument.partition("=")
        if before in spellings:
            argument = path_for(argument)
        elif equals and flag in spellings:
            argument = f"{flag}={path_for(value)}"
        changed.append(argument)
    return changed


def _find_recipe(name: str) -> str:
    """Lets --flagfile name a packaged recipe, which has no handy path once installed."""
    recipe = resources.files("configs") / "recipes" / f"{name.removesuffix('.flags')}.flags"
    return str(recipe) if not os.path.exists(name) and recipe.is_file() else name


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
