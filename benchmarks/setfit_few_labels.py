"""Trains SetFit on a table, and scores it on another. It runs in the peers' environment.

It draws 20 pairs of each sort for a text, as SetFit's paper does. The library's default is every
pair, which for 256 texts takes five times as long.
"""

import csv
import json
import sys
from pathlib import Path

from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments
from sklearn.metrics import f1_score


def read(path: str) -> dict[str, list[str]]:
    with open(path, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return {column: [row[column] for row in rows] for column in ("text", "label")}


def main() -> None:
    name, train, test, folder = sys.argv[1:]
    model = SetFitModel.from_pretrained(name)
    arguments = TrainingArguments(
        output_dir=folder, batch_size=16, num_iterations=20, save_strategy="no", report_to="none"
    )
    Trainer(model=model, args=arguments, train_dataset=Dataset.from_dict(read(train))).train()
    rows = read(test)
    macro_f1 = f1_score(rows["label"], list(model.predict(rows["text"])), average="macro")
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "scores.json").write_text(json.dumps({"test": {"macro_f1": macro_f1}}))


if __name__ == "__main__":
    main()
