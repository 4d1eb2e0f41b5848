"""rondine-train --check."""

import os

import pytest

from beam_pipelines.errors import UserError
from tests.fake_bucket import error
from tests.trainer import toys


def verdicts(capsys):
    lines = capsys.readouterr().out.splitlines()
    return {line[9:23].strip(): line[:9].strip() for line in lines}


def test_one_step_is_taken_and_nothing_is_left(flags, tmp_path, capsys):
    toys.train(tmp_path / "model", **flags, check=True)
    assert verdicts(capsys) == dict.fromkeys(["Devices", "Data", "Model folder", "One step"], "ok")
    assert not os.listdir(tmp_path)


def test_each_fault_has_its_line(flags, bucket, bucket_server, capsys):
    bucket_server.meddle = lambda method, _, serve: serve() if method == "GET" else error(403, "No")
    with pytest.raises(UserError, match=r"would fail: model folder, one step\."):
        toys.train(bucket, **flags, gradient_accumulation_steps=3, check=True)
    with pytest.raises(UserError, match=r"would fail: devices, model folder\."):
        toys.train(bucket, **flags, device="gpu", check=True)
    assert verdicts(capsys)["One step"] == "unknown"
