"""Whatever is typed reaches a command unchanged, from the page and from a shell."""

import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer.predict import PredictOptions
from trainer.web.commands import as_shell_script, build_command, parse_command

AWKWARD = ["--flagfile=x", "--help", "$(touch x) `y` ; z", 'it\'s "so"\n\\', " ", "é" * 90]


@given(st.sampled_from(AWKWARD) | st.text(st.characters(codec="utf-8", min_codepoint=1)))
def test_a_text_reaches_the_command_as_it_was_typed(text):
    command = build_command("rondine-predict", {"model_dir": "m", "text": text})
    assert parse_command(PredictOptions, command).text == (text,)


@pytest.mark.parametrize("home", ["", "elsewhere"])
def test_the_shown_command_does_the_same_in_a_shell(tmp_path, monkeypatch, home):
    monkeypatch.setenv("HOME", str(tmp_path / home))
    (workdir := tmp_path / "my 'work'").mkdir()
    echo = "import json, os, sys; print(json.dumps([os.getcwd(), *sys.argv[1:]]))"
    script = as_shell_script(workdir, [[sys.executable, "-c", echo, *AWKWARD]])
    assert json.loads(subprocess.check_output(["sh", "-c", script])) == [str(workdir), *AWKWARD]
