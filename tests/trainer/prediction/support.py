"""Labels a file, and reads the table back without Rondine."""

import csv
import io
import json

import pyarrow.parquet as pq

from beam_pipelines.core.base.files import read_file
from trainer.predict import PredictOptions, predict


def label(source, output, **flags):
    flags = {"model_dir": "m", "overwrite": True, **flags}
    predict(PredictOptions(input=source, output=output, **flags))
    content = read_file(str(output))
    if str(output).endswith(".parquet"):
        return pq.read_table(io.BytesIO(content)).to_pylist()
    if str(output).endswith(".jsonl"):
        return [json.loads(line) for line in content.splitlines()]
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))
