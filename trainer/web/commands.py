"""Command lines: made from a form's values, checked as the command would, shown and started."""

import shlex
import sys
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from beam_pipelines.core.options import cli
from beam_pipelines.errors import UserError
from trainer.web.folders import is_sendable

# The program's name, then its arguments.
Command: TypeAlias = list[str]
OptionsT = TypeVar("OptionsT", bound=cli.Options)

_NUMBERS = {int: "a whole number, such as 1000", float: "a number, such as 0.001 or 1e-3"}
_LINE_WIDTH = 80
_LONGEST_ARGUMENT = 100_000  # In bytes. Linux takes 128 KiB.


def command_line(program: str, flags: Mapping[str, Any]) -> Command:
    """A flag of None is left out, and a list repeats its flag."""
    command = [program]
    for flag, value in flags.items():
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, bool):
                command.append(f"--{flag}" if each else f"--no{flag}")
            elif each is not None:
                # One argument, so that no value can be read as a flag.
                command.append(f"--{flag}={_checked(flag, str(each))}")
    return command


def options_of(kind: type[OptionsT], command: Command) -> OptionsT:
    """Raises the error that the command itself would, but for a plainer one about numbers."""
    hints = typing.get_type_hints(kind)
    for flag, _, value in (argument[2:].partition("=") for argument in command[1:]):
        for number in _NUMBERS.keys() & {hints.get(flag), *typing.get_args(hints.get(flag))}:
            try:
                number(value)
            except ValueError:
                raise UserError(f"--{flag} must be {_NUMBERS[number]}.") from None
    return cli.parse(kind, command[1:])


def executable(command: Command, cause_file: Path) -> list[str]:
    """With this Python, whatever is on PATH. -P: no file in the work folder can be imported."""
    if command[0] == "python":
        return [sys.executable, "-P", *command[1:]]
    return [sys.executable, "-P", "-m", "trainer.web.child", str(cause_file), *command]


def for_a_terminal(workdir: Path, commands: Sequence[Command]) -> str:
    home = Path.home()
    at_home = workdir.is_relative_to(home) and home != home.parent
    folder = shlex.quote(str(workdir.relative_to(home) if at_home else workdir))
    return "\n".join([f"cd {'~/' * at_home}{folder}", *map(_wrapped, commands)])


def _wrapped(command: Command) -> str:
    """A browser would break a long line in the middle of a flag."""
    lines = command[:1]
    for word in map(shlex.quote, command[1:]):
        if len(lines[-1]) + len(word) < _LINE_WIDTH:
            lines[-1] += f" {word}"
        else:
            lines.append(f"  {word}")
    return " \\\n".join(lines)


def _checked(flag: str, value: str) -> str:
    if not is_sendable(value):
        raise UserError(f"--{flag} holds a NUL or a broken character. Type it again.")
    if len(value.encode()) > _LONGEST_ARGUMENT:
        raise UserError(f"--{flag} is too long: the limit is {_LONGEST_ARGUMENT:,} bytes.")
    return value
