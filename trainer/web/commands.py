"""Builds command lines from a form's values, parses them, formats them for a shell and runs them.

As a program, this module is a job's child process. It runs one command, and records why it failed.
"""

import importlib
import os
import shlex
import subprocess
import sys
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, TypeAlias, TypeVar

import orjson

from beam_pipelines.core.base.processes import start_module
from beam_pipelines.core.options import cli
from beam_pipelines.errors import UserError
from trainer.web.folders import is_valid_argument

Command: TypeAlias = list[str]  # The program's name is followed by its arguments.
OptionsT = TypeVar("OptionsT", bound=cli.Options)

# A failed command leaves its message in one file, and its code and flag as JSON in another.
MESSAGE_SUFFIX, CODE_SUFFIX = ".cause", ".code"

_MODULES = {
    "rondine-prepare": "beam_pipelines.prepare",
    "rondine-train": "trainer.train",
    "rondine-finetune": "trainer.finetune",
    "rondine-distill": "trainer.distill",
    "rondine-sample": "trainer.sample",
    "rondine-estimate": "trainer.estimate",
    "rondine-predict": "trainer.predict",
    "rondine-convert": "trainer.convert",
}
_NUMBER_HINTS = {int: "a whole number, such as 1000", float: "a number, such as 0.001 or 1e-3"}
_LINE_WIDTH = 80
_MAX_ARGUMENT_BYTES = 100_000  # Linux takes 128 KiB.


def build_command(program: str, flags: Mapping[str, Any]) -> Command:
    """Returns a command line. A flag whose value is None is left out, and a list repeats it."""
    command = [program]
    for flag, values in flags.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, bool):
                command.append(f"--{flag}" if value else f"--no{flag}")
            elif value is not None:
                _check_argument(flag, str(value))
                # Flag and value are one argument, so that no value can be read as a flag.
                command.append(f"--{flag}={value}")
    return command


def parse_command(options_type: type[OptionsT], command: Command) -> OptionsT:
    """Returns a command's options, or raises its own error. That for a bad number is plainer."""
    hints = typing.get_type_hints(options_type)
    for argument in command[1:]:
        flag, _, value = argument.removeprefix("--").partition("=")
        flag_types = {hints.get(flag), *typing.get_args(hints.get(flag))}
        for number_type in _NUMBER_HINTS.keys() & flag_types:
            try:
                number_type(value)
            except ValueError:
                hint = _NUMBER_HINTS[number_type]
                raise UserError(f"--{flag} must be {hint}.", flag=flag) from None
    return cli.parse(options_type, command[1:])


def as_shell_script(workdir: Path, commands: Sequence[Command]) -> str:
    """Returns the lines that do the same in a terminal, starting with a `cd`."""
    home = Path.home()
    if workdir.is_relative_to(home) and home != home.parent:
        folder = f"~/{shlex.quote(str(workdir.relative_to(home)))}"
    else:
        folder = shlex.quote(str(workdir))
    return "\n".join([f"cd {folder}", *map(_wrap_lines, commands)])


def start_command(
    command: Command, workdir: Path, log: IO[bytes], error_prefix: Path
) -> subprocess.Popen:
    """Starts a command with this Python, whatever is on PATH, and without a shell.

    If it fails, it writes files whose paths start with `error_prefix`, for `read_error`.
    """
    return start_module(
        "trainer.web.commands",
        str(error_prefix),
        *command,
        variables={"PYTHONIOENCODING": "utf-8"},
        cwd=workdir,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,  # One signal then reaches its workers too.
    )


def as_user_error(error: BaseException) -> UserError:
    """Returns any exception as a UserError, whose message needs no traceback to be understood."""
    if isinstance(error, UserError):
        return UserError(str(error), code=error.code, flag=error.flag)
    if isinstance(error, FileNotFoundError) and error.filename:
        return UserError(f"{error.filename} has been moved or deleted.")
    if isinstance(error, OSError) and error.strerror:
        place = f"{error.filename}: " if error.filename else ""
        return UserError(f"{place}{error.strerror}.")
    if isinstance(error, MemoryError):
        return UserError("There is not enough memory.")
    return UserError(f"{type(error).__name__}: {error}")


def read_error(error_prefix: Path) -> UserError | None:
    """Returns the error that ended a command, or None if it recorded none."""
    message_file, code_file = _error_files(error_prefix)
    message = message_file.read_text("utf-8", "ignore") if message_file.exists() else ""
    if not message:
        return None
    code_and_flag = orjson.loads(code_file.read_bytes()) if code_file.exists() else {}
    return UserError(message, **code_and_flag)


def _write_error(error_prefix: Path, error: UserError) -> None:
    message_file, code_file = _error_files(error_prefix)
    # The message comes last, so that a kill never leaves one beside half of a code.
    code_file.write_bytes(orjson.dumps({"code": error.code, "flag": error.flag}))
    message_file.write_text(str(error), "utf-8", "replace")


def _error_files(error_prefix: Path) -> tuple[Path, Path]:
    return Path(f"{error_prefix}{MESSAGE_SUFFIX}"), Path(f"{error_prefix}{CODE_SUFFIX}")


def _wrap_lines(command: Command) -> str:
    """Breaks a command between its arguments. A browser would break it in the middle of a flag."""
    lines = [command[0]]
    for argument in map(shlex.quote, command[1:]):
        if len(lines[-1]) + len(argument) < _LINE_WIDTH:
            lines[-1] += f" {argument}"
        else:
            lines.append(f"  {argument}")
    return " \\\n".join(lines)


def _check_argument(flag: str, value: str) -> None:
    if not is_valid_argument(value):
        raise UserError(f"--{flag} holds a NUL or a broken character. Type it again.", flag=flag)
    if len(value.encode()) > _MAX_ARGUMENT_BYTES:
        raise UserError(
            f"--{flag} is too long: the limit is {_MAX_ARGUMENT_BYTES:,} bytes.", flag=flag
        )


def _run_in_child(error_prefix: Path, command: Command) -> None:
    program, *arguments = command
    if program == "python":
        # With -P, no file in the work folder can be imported.
        os.execv(sys.executable, [sys.executable, "-P", *arguments])
    sys.argv = command
    try:
        importlib.import_module(_MODULES[program]).main()
    except (Exception, SystemExit) as raised:
        # A command turns the errors that it expects into an exit.
        error = raised.__context__ if isinstance(raised, SystemExit) else raised
        if isinstance(error, Exception):
            _write_error(error_prefix, as_user_error(error))
        raise


if __name__ == "__main__":
    _run_in_child(Path(sys.argv[1]), sys.argv[2:])
