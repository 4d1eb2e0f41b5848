"""The process that keeps a model loaded for the Try tab."""

import os
import shutil
from pathlib import Path

import psutil
import pytest

from trainer.web import submissions
from trainer.web.model_process import PredictionRequest

pytestmark = pytest.mark.extended

MODEL = Path(__file__).parents[2] / "released/format-1/model"


def test_a_model_stays_loaded_until_its_weights_change(app):
    def ask(text):
        return app.model_process.submit(
            submissions.prediction_request(app, {"model_dir": "models/a", "text": text})
        )

    def process():
        return psutil.Process(app.model_process._child.process.pid)

    shutil.copytree(MODEL, model := app.folders.workdir / "models/a")
    first, loaded = ask("Buongiorno a [MASK]"), process()
    assert ask("Buongiorno a [MASK]") is first
    assert first.ended.wait(300)
    assert len(first.result.masks[0]) == 5

    [weights] = model.glob("checkpoints/*/weights.safetensors")
    before = weights.stat()
    weights.write_bytes(b"Reading this again would fail.")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (second := ask("[MASK] a [MASK]")).ended.wait(300)
    assert len(second.result.masks) == 2

    unchecked = PredictionRequest(["rondine-predict", "--model_dir=models/a", "--text=a"], False)
    assert app.model_process.submit(unchecked).ended.wait(300)
    assert (unchecked.error.code, unchecked.error.flag) == ("no_mask", "text")

    weights.touch()
    third = ask("[MASK]")
    assert not loaded.is_running()
    process().kill()
    assert third.ended.wait(300)
    assert "process ended" in str(third.error)

    fourth = ask("[MASK]")
    app.model_process.stop_request()
    assert fourth.ended.wait(300)
    assert (fourth.is_stopped, fourth.error) == (True, None)
