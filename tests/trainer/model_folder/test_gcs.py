"""Everything in the loopback bucket. TensorFlow's own gs:// client reads the records."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from beam_pipelines.core.base.files import Folder
from tests.fake_bucket import error
from tests.trainer import toys
from tests.trainer.gcs_proxy import proxied

pytestmark = pytest.mark.extended

# One process, since loading TensorFlow is most of the time.
SCRIPT = """
import sys
from beam_pipelines.errors import UserError
from trainer.convert import ConvertOptions
from trainer.convert import convert
from trainer.predict import PredictOptions
from trainer.predict import predict
from trainer.train import TrainOptions
from trainer.train import train

bucket, local = sys.argv[1:]
flags = dict(data=f"{bucket}/data", model="bert-tiny", layers=1, width=16, dropout=0.1)
flags |= dict(train_batch_size=4, schedule="constant", num_warmup_steps=0, log_steps=1)
flags |= dict(save_checkpoints_steps=2, keep_checkpoints=1)
for folder, steps in [(f"{bucket}/model", 4), (f"{bucket}/model", 6), (local, 6)]:
    train(TrainOptions(model_dir=folder, num_train_steps=steps, **flags))
convert(ConvertOptions(input=f"{bucket}/model", output=f"{bucket}/exported"))
for folder in (f"{bucket}/exported", local):
    print(next(predict(PredictOptions(model_dir=folder, text="pane [MASK]"))).masks)
try:
    train(TrainOptions(model_dir=f"{local}-2", **flags | dict(data=f"{bucket}/locked")))
except UserError as error:
    print(error)
"""
REFUSAL = "vm@project.example does not have storage.objects.get access."


def test_records_model_and_export_can_all_be_on_gcs(bucket, bucket_server, dataset, tmp_path):
    remote = Folder.at(bucket)
    for file in filter(Path.is_file, Path(dataset).rglob("*")):
        for copy in ("data", "locked"):
            remote.write(f"{copy}/{file.relative_to(dataset)}", file.read_bytes())

    def refuse_to_tensorflow(method, path, serve):
        status, content, headers = serve()
        if "locked%2Feval" in path and isinstance(content, bytes):
            return 403, json.dumps(error(403, REFUSAL)[1], indent=2).encode(), {}
        return status, content, headers

    bucket_server.meddle = refuse_to_tensorflow
    with proxied(tmp_path) as env:
        command = [sys.executable, "-c", SCRIPT, bucket, tmp_path / "local"]
        done = subprocess.run(
            command, env=env, capture_output=True, text=True, timeout=600, cwd=toys.ROOT
        )
    assert done.returncode == 0, done.stderr
    assert "Resuming from step 4" in done.stderr
    exported, local, refusal = done.stdout.splitlines()
    assert exported == local
    assert REFUSAL in refusal and f"{bucket}/locked/eval/0.tfrecord" in refusal
    assert toys.losses(f"{bucket}/model") == pytest.approx(
        toys.losses(tmp_path / "local"), abs=1e-5
    )
    kept = (remote / "model").names("checkpoints")
    assert kept == Folder(str(tmp_path / "local")).names("checkpoints")
    assert "checkpoints/step-00000006" in kept and len(kept) <= 2
    assert len(remote.names("model/logs/train")) == 2
    assert not [path for _, path in bucket_server.requests if path.endswith("/b/fake")]
