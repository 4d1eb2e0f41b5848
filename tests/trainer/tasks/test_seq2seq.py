"""rondine-finetune on a BART: sources and targets."""

import csv
from unittest import mock

import pytest

from beam_pipelines.core.normalizers.lexicon import Lexicon
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.core.reading.open_table import open_table
from beam_pipelines.core.tokenizers.building import from_wordpiece
from beam_pipelines.errors import UserError
from tests.trainer import toy_families, toys
from trainer.finetune import FinetuneOptions, finetune
from trainer.labels.table import LabelledTable
from trainer.predict import PredictOptions, predict
from trainer.tasks.seq2seq import Seq2Seq, find_pair_columns
from trainer.training import loop
from trainer.training.start import read_config


def answer(post):
    """The first two words of the next topic."""
    topic = next(n for n, words in enumerate(toys.TOPICS) if post.split()[0] in words)
    return " ".join(toys.TOPICS[(topic + 1) % len(toys.TOPICS)][:2])


@pytest.mark.extended
def test_a_bart_learns_to_write_the_second_column(dataset, tmp_path_factory, tmp_path):
    with (tmp_path / "pairs.tsv").open("w") as file:
        csv.writer(file, delimiter="\t").writerows(
            (x, answer(x)) for x in toys.posts(400, longest=7)
        )
    options = FinetuneOptions(
        init_checkpoint=toy_families.trained("bart", dataset, tmp_path_factory),
        train_file=tmp_path / "pairs.tsv",
        model_dir=tmp_path / "model",
        num_train_steps=80,
        save_checkpoints_steps=80,
        learning_rate=0.02,
    )
    assert finetune(options).metrics["accuracy"] > 0.98
    posts = toys.posts(10, seed=9)
    (tmp_path / "new.txt").write_text("\n".join(posts))
    results = predict(PredictOptions(model_dir=tmp_path / "model", input=tmp_path / "new.txt"))
    assert [result.outputs for result in results] == [[answer(post)] for post in posts]


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.tsv", "gol di testa\t1.0\npane e pasta\t2  b\n", ()),
        ("a.csv", "Target,id,Source\n1.0,7,gol di testa\n2  b,8,pane e pasta\n", ()),
        ("a.csv", "post,reply\ngol di testa,1.0\npane e pasta,2  b\n", ()),
        ("a.csv", "id,text,label\n7,gol di testa,1.0\n8,pane e pasta,2  b\n", ()),
        ("a.csv", "id,it,en\n7,gol di testa,1.0\n8,pane e pasta,2  b\n", ("it", "en")),
        (
            "a.jsonl",
            '{"source":"gol di testa","target":"1.0"}\n{"source":"pane e pasta","target":"2  b"}',
            (),
        ),
    ],
)
def test_the_two_columns_are_found_and_targets_keep_their_spelling(tmp_path, name, content, flags):
    (tmp_path / name).write_text(content)
    opened = open_table(str(tmp_path / name))
    source, target = find_pair_columns(opened, *(flags or (None, None)))
    table = LabelledTable.read([name], opened.with_text_column(source), [target], as_text=True)
    assert (table.texts, table.labels) == (["gol di testa", "pane e pasta"], [("1.0",), ("2  b",)])


def test_three_columns_of_other_names_are_not_guessed_at(dataset, tmp_path):
    (tmp_path / "a.csv").write_text("id,text,en\n7,gol di testa,a header\n8,pane e pasta,food\n")
    paths = {"train_file": tmp_path / "a.csv", "model_dir": tmp_path / "model"}
    with pytest.raises(UserError, match=r"no column is called 'target'.*en"):
        finetune(FinetuneOptions(model="bart-tiny", preprocessing=dataset, **paths))


def test_a_named_label_column_wins_over_one_called_target(dataset, tmp_path):
    (tmp_path / "a.csv").write_text("text,target,label\ngol di testa,a,pane\nal mare,b,sole\n")
    (tmp_path / "b.csv").write_text("text,target,label\nin treno,a,pane\n")
    paths = {"train_file": tmp_path / "a.csv", "eval_file": tmp_path / "b.csv"}
    flags = {"model": "bart-tiny", "preprocessing": dataset, "label_field": ["label"]}
    with (
        mock.patch.object(loop, "fit", side_effect=InterruptedError) as fit,
        pytest.raises(InterruptedError),
    ):
        finetune(FinetuneOptions(model_dir=tmp_path / "model", **paths, **flags))
    assert "pane" in toys.TOKENIZER.decode(fit.call_args.args[1].train.arrays["target"][0])


def test_targets_are_not_normalized_and_must_be_spelt():
    def targets(pieces):
        tokenizer = from_wordpiece([*toys.PIECES, "<number>", *pieces])
        social = Preprocessing(NormalizerSettings(), Lexicon(), tokenizer)
        table = LabelledTable(("t.csv",), [2, 3], ["gol", "sole"], [("0",), ("1",)])
        config = read_config("bart-tiny", tokenizer.vocab_size)
        (row,) = Seq2Seq(table, table, config, social, None).train.arrays["target"]
        return set(tokenizer.decode(row).split()) - {"[CLS]", "[SEP]"}

    assert targets(["0", "1"]) == {"0", "1"}
    with pytest.raises(UserError, match=r"cannot spell 1 targets of t.csv: row 3 has '1'"):
        targets(["0"])


def test_each_source_stays_with_its_target_and_long_ones_are_cut():
    posts = toys.posts(60, longest=20)
    table = LabelledTable(
        ("t",), list(range(60)), posts, [(" ".join(x.split()[::-3]),) for x in posts]
    )
    preprocessing = Preprocessing.plain(toys.TOKENIZER)
    objective = Seq2Seq(table, table, read_config("bart-tiny", 26), preprocessing, max_tokens=16)
    arrays, found = objective.train.arrays, []
    for row, numbers in enumerate(arrays["source_sequence_ids"]):
        for number in range(1, numbers.max() + 1):
            source = arrays["source"][row][numbers == number]
            target = arrays["target"][row][arrays["target_sequence_ids"][row] == number]
            found.append(tuple(toys.TOKENIZER.decode(ids[1:-1]) for ids in (source, target)))
    cut = [(" ".join(x.split()[:14]), y) for x, (y,) in zip(posts, table.labels, strict=True)]
    assert sorted(found) == sorted(cut)
    assert objective.truncated == sum(len(post.split()) > 14 for post in posts) > 0
