import subprocess
import sys

import pytest

from beam_pipelines import normalize as command


def normalize(*flags, data=b""):
    command = [sys.executable, "-m", "beam_pipelines.normalize", "--profile=none", *flags]
    return subprocess.run(command, input=data, capture_output=True, check=False)


def test_a_file_gives_one_line_for_each_post(tmp_path):
    (tmp_path / "a.csv").write_text('date,frase\n01/02/2024,"a\nb"\n,x,y\n01/02/2024,c\n')
    result = normalize(f"--input={tmp_path / 'a.csv'}", "--text_field=frase")
    assert (result.returncode, result.stdout) == (0, b"a b\nc\n")
    assert b"1 unreadable" in result.stderr


def test_standard_input_in_another_encoding_names_the_flag():
    result = normalize(data=b"caff\xe8\n")
    assert result.returncode == 1
    assert b"--encoding" in result.stderr


@pytest.mark.extended
def test_the_language_is_taken_from_the_posts():
    def last(posts, **flags):
        return list(command.normalize(command.NormalizeOptions(**flags), posts))[-1]

    english = ["we walked home through the rain again", "#goodmorningeveryone #lowtidewalk"]
    assert last(english) == last(english, language="en") != last(english, language="it")
    turkish = ["bu akşam deniz kenarında yürüyüş yaptık", "IŞIK"]
    assert (last(turkish), last(turkish, language="none")) == ("ışık", "işik")


def test_a_pipes_first_line_does_not_settle_the_language():
    lines = [["good morning to all of you"], *[["bu akşam deniz kenarında IŞIK vardı"]] * 3]
    options = command.NormalizeOptions(profile="light", lowercase=True)
    assert list(command._normalize_batches(options, lines))[-1] == [
        "bu akşam deniz kenarında ışık vardı"
    ]
