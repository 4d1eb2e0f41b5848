"""Flags that are given more than once."""

import pytest

from beam_pipelines.core.options import cli
from beam_pipelines.core.options.flags import PrepareOptions
from beam_pipelines.errors import UserError


def parse(flags):
    return cli.parse(PrepareOptions, ["--output=data", *flags.split()], rest="beam_args")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--output=other", "--output takes one value, and is given both data and other"),
        ("--vocab_size=10 --vocab_size 20", "both 10 and 20"),
        ("--profile=light --profile=none", "both light and none"),
        ("--overwrite --nooverwrite", "both True and False"),
        ("--flagfile=alberto-prepare --dupe_factor=2 --dupe_factor=3", "both 2 and 3"),
        ("--dupe_factor=2 --flagfile=alberto-prepare", "put --flagfile first"),
    ],
)
def test_a_typed_value_is_never_dropped(flags, message):
    with pytest.raises(UserError, match=message):
        parse(flags)


def test_a_flag_may_repeat_its_value_and_a_list_gathers_all():
    options = parse("--input=a --output=data --overwrite --input b --overwrite=true --runner=X")
    assert (options.input, options.output, options.overwrite) == (("a", "b"), "data", True)
    assert options.beam_args == ("--runner=X",)


@pytest.mark.parametrize("flag", ["--flagfile=", "--flagfile ", "-flagfile="])
def test_a_flag_file_is_overridden_by_flags_and_by_a_later_file(tmp_path, flag):
    (tmp_path / "mine").write_text("--vocab_size=99\n--dupe_factor=3\n")
    options = parse(f"{flag}alberto-prepare {flag}{tmp_path}/mine --dupe_factor=2")
    assert (options.profile, options.vocab_size, options.dupe_factor) == ("alberto", 99, 2)
