"""Exports base-size training steps as StableHLO, for benchmarks/accelerator.py to time elsewhere.

The files hold no weights. Each model gets its step, one real batch, and its config.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks import harness
from tests.trainer.training.stablehlo import export_steps
from trainer.train import TrainOptions, train

MODERNBERT_BASE = {
    "model_type": "modernbert",
    "hidden_size": 768,
    "num_hidden_layers": 22,
    "num_attention_heads": 12,
    "intermediate_size": 1152,
    "max_position_embeddings": 512,
}


def main() -> None:
    parser = harness.parser(__doc__, "it-*")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=256, help="of 128 tokens, in a batch")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        posts = harness.read_posts(arguments.input, arguments.every)
        paths = [
            f"--input={harness.write_posts(work / 'posts.jsonl', posts)}",
            f"--output={work}/data",
        ]
        flags = ["--vocab_size=32000", "--max_seq_length=128"]
        harness.measure(harness.python("beam_pipelines.prepare", *paths, *flags), log=work / "log")
        (work / "modernbert.json").write_text(json.dumps(MODERNBERT_BASE))
        models = {"bert-base": "bert-base", "modernbert-base": work / "modernbert.json"}
        for name, model in models.items():
            options = TrainOptions(
                data=[work / "data"],
                model=model,
                model_dir=work / name,
                train_batch_size=arguments.rows,
                gradient_accumulation_steps=1,
            )
            export(options, arguments.output / name)
    print(f"Next, on the accelerator: python benchmarks/accelerator.py {arguments.output}")


def export(options: TrainOptions, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    steps = export_steps(lambda: train(options), folder)
    (folder / "eval.mlir").unlink()
    # The compiled step takes these first, and then the weights and the optimizer's state.
    np.savez_compressed(folder / "arguments.npz", *tf.nest.flatten(steps.train_arguments))
    batch = steps.train_arguments[0]
    sequence_ids = batch["sequence_ids"].numpy()  # [1, rows, length], and 0 on padding.
    work = {
        "config": steps.plan.start.config.to_json(),
        "tokens": int(np.count_nonzero(sequence_ids)),
        "posts": int(sequence_ids.max(axis=-1).sum()),
        "masked": int(batch["masked_lm_weights"].numpy().sum()),
        "loss_row": steps.score_names.index("loss"),
    }
    (folder / "work.json").write_text(json.dumps(work))


if __name__ == "__main__":
    main()
