import apache_beam as beam
import orjson
import pytest
from apache_beam.runners.portability.fn_api_runner import worker_handlers

from beam_pipelines.core.base.files import Folder
from beam_pipelines.runners.launcher import Launcher
from beam_pipelines.stages.shuffle import SaveResults


@pytest.mark.parametrize("mode", ["multi_processing", "multi_threading"])
@pytest.mark.extended
def test_workers_get_all_of_an_input_that_takes_long_to_send(mode, tmp_path, monkeypatch):
    # Beam's timer loses data when it fires during a send. At a second, that takes a large job.
    monkeypatch.setattr(worker_handlers, "DATA_BUFFER_TIME_LIMIT_MS", 1)
    sizes, store = list(range(1 << 20, (1 << 20) + 100)), Folder(str(tmp_path))

    def build(pipeline):
        large = pipeline | beam.Create(sizes) | beam.Map(bytes)
        # What is flattened goes to the runner, and back to the workers.
        sent = (large, pipeline | "none" >> beam.Create([])) | beam.Flatten()
        sent | beam.Map(len) | SaveResults(store, "sizes")

    with Launcher(["--direct_num_workers=2", f"--direct_running_mode={mode}"]) as launcher:
        launcher.start_workers_for(0)
        launcher.run("sizes", build)
    assert sorted(orjson.loads(store.read("sizes"))) == sizes
