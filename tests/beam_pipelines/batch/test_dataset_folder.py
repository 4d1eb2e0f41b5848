"""Prepare and rondine-dataset in a folder that others use too."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from datetime import UTC, datetime

import pyarrow.parquet as pq
import pytest

from beam_pipelines import dataset as command
from beam_pipelines.batch import pipeline
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.log import Log
from beam_pipelines.errors import UserError
from tests.beam_pipelines.batch.outputs import Outputs, write_jsonl, write_lines
from tests.beam_pipelines.core.dataset.support import everything_in
from tests.posts import made_up

A, B, C = (made_up(12, seed) for seed in range(3))


def faults(folder):
    return command.verify(command.VerifyOptions(data=folder))


def is_sound(folder):
    return faults(folder) == []


@pytest.fixture
def base(sample_dataset, tmp_path):
    return shutil.copytree(sample_dataset.folder, tmp_path / "data")


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    return [write_lines(folder / name, ["mine"]) for name in names]


def test_only_listed_files_go_and_paths_are_literal(run, tmp_path, sample_dataset):
    neighbour = shutil.copytree(sample_dataset.folder, tmp_path / "in [1]" / "run1")
    folder = tmp_path / "in [1]" / "run[1]"
    mine = plant(folder, "_work/thesis/chapter.tex", "report-2025.html")
    first = run(write_jsonl(tmp_path / "a.jsonl", [*A, A[0]]), output=folder)
    mine += plant(folder, "preprocessing/clean.py", "train/0123456789abcdef-00000.tfrecord")
    mine += [write_jsonl(folder / "rejects/20240101-tweets.jsonl", B)]
    old = set(first.paths("train"))
    mine += first.paths("rejects")
    second = run(*mine[-2:], output=folder, overwrite=True)
    assert set(B) < set(second.texts)
    assert all(path.exists() for path in mine) and not any(path.exists() for path in old)
    named = [fault.partition(" is a stray file")[0] for fault in faults(folder)]
    assert named == [str(mine[-1]), str(mine[-3])] and is_sound(neighbour)


def test_an_overwrite_does_not_leave_its_input_in_the_corpus(run, base):
    with pytest.raises(UserError, match="would find its posts twice"):
        run(base / "corpus", overwrite=True)
    assert is_sound(base)


@pytest.mark.parametrize("lost", ["removed/*", "commits/*"])
def test_an_overwrite_is_refused_if_the_removals_were_lost(run, tmp_path, lost):
    data = run(posts := write_jsonl(tmp_path / "a.jsonl", A)).folder
    command.remove(command.RemoveOptions(data=data, ids=write_lines(tmp_path / "ids", ["p1"])))
    for path in data.glob(lost):
        path.unlink()
    with pytest.raises(UserError, match=r"removed/\w+-\d+\.parquet.* would come back"):
        run(posts, overwrite=True)
    assert A[1] not in pq.read_table(data / "corpus")["text"].to_pylist()


@pytest.mark.extended
@pytest.mark.parametrize("is_first", [True, False])
def test_the_raw_posts_of_a_stopped_run_are_named(run, tmp_path, monkeypatch, is_first):
    def stop(*_):
        assert is_first or is_sound(tmp_path / "data")  # A live run is no fault.
        raise KeyboardInterrupt

    if not is_first:
        run(write_jsonl(tmp_path / "a.jsonl", A))
    posts = write_jsonl(tmp_path / "b.jsonl", B, "q")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pipeline, "_deduplicate", stop)
        run(posts, append=not is_first)
    (work,) = (tmp_path / "data").glob("_work/*")
    assert faults(tmp_path / "data")[0].startswith(f"{work} holds the raw posts")
    if not is_first:
        facts = command.info(command.InfoOptions(data=tmp_path / "data"))
        assert facts["abandoned_work"] == [f"_work/{work.name}"]
    assert is_sound(run(posts, append=not is_first).folder)


def test_an_append_without_the_author_key_is_refused_before_any_work(run, tmp_path, monkeypatch):
    def table(name, texts):
        return write_lines(tmp_path / name, ["text,author", *(f"{text},a1" for text in texts)])

    run(table("a.csv", A))
    monkeypatch.delenv("RONDINE_AUTHOR_KEY")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    with monkeypatch.context() as patch, pytest.raises(UserError, match="this machine lacks"):
        patch.delattr(pipeline, "_read_files")
        run(table("b.csv", B), append=True)
    assert run(write_lines(tmp_path / "c.txt", C), append=True).texts == sorted(A + C)
    assert not (tmp_path / "config").exists()


def test_an_append_that_is_overtaken_adds_each_post_once(run, tmp_path, monkeypatch):
    a, b, c = (
        write_jsonl(tmp_path / f"{n}.jsonl", t, n) for n, t in zip("abc", (A, B, C), strict=True)
    )
    run(a, dedup="none")
    read_files = pipeline._read_files

    def read_after_another(*arguments):
        monkeypatch.undo()
        run(b, c, append=True)
        return read_files(*arguments)

    monkeypatch.setattr(pipeline, "_read_files", read_after_another)
    dataset = run(b, append=True)
    assert dataset.texts == sorted(A + B + C) and not dataset.unlisted()


@pytest.mark.parametrize("name", ["spiece.model", "counts_1grams.txt", "../fingerprints/*"])
def test_an_append_names_a_damaged_file(run, base, tmp_path, name):
    path = next((base / "preprocessing").glob(name))
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    with pytest.raises(UserError, match=rf"\A\S+{path.name} is damaged[^\n]*\Z"):
        run(write_jsonl(tmp_path / "a.jsonl", A), append=True, preprocessing=None)


def test_records_are_written_again_after_a_failed_commit(run, tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", A)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(Log, "clean_up", lambda *_: None)
        patch.setattr(Log, "try_commit", lambda *_: (_ for _ in ()).throw(TimeoutError))
        run(path)
    shutil.rmtree(tmp_path / "data" / "train")
    (tmp_path / "data/_work/run.json").touch()  # As the first release could leave it.
    assert run(path).texts == sorted(A) and is_sound(tmp_path / "data")


def test_a_datasets_own_columns_hold(run, tmp_path):
    def table(name, answers):
        return write_lines(tmp_path / name, ["text,risposta", *(f"no,{each}" for each in answers)])

    run(table("a.csv", A), text_field="risposta")
    other_shape = write_jsonl(tmp_path / "c.jsonl", C)
    assert run(table("b.csv", B), other_shape, append=True).texts == sorted(A + B + C)


@pytest.mark.extended
def test_a_later_test_set_takes_its_posts_out(run, tmp_path, capsys):
    posts = write_jsonl(tmp_path / "a.jsonl", [*A, f"RT @ada: {A[0]}"])
    run(posts)
    test_set = [write_lines(tmp_path / "test.txt", [A[0], f"{A[1]} ancora", B[0]])]
    dataset = run(append=True, exclude=test_set)
    assert "deleted or excluded: 2" in capsys.readouterr().out
    assert dataset.texts == sorted(A[2:]) and not any(each["text"] for each in dataset.rejects)
    assert len(dataset.posts("train") + dataset.posts("eval")) == 10
    facts = command.info(command.InfoOptions(data=dataset.folder))
    assert facts["counts"]["dropped"] == {"duplicate": 1, "excluded": 2}
    run(posts, append=True, exclude=test_set)
    assert command.info(command.InfoOptions(data=dataset.folder)) == facts


def test_deletion_notices_before_and_after_their_posts(run, tmp_path):
    def notices(*ids):
        return [json.dumps({"delete": {"status": {"id_str": id}}}) for id in ids]

    first = write_jsonl(tmp_path / "a.jsonl", A)
    first.write_text(first.read_text() + "\n".join(notices("p0", "q0")))
    assert run(first).texts == sorted(A[1:])
    later = (
        write_jsonl(tmp_path / "b.jsonl", [*B, A[0]], "q"),
        write_lines(tmp_path / "c.jsonl", notices("p1")),
    )
    dataset = run(*later, append=True)
    assert dataset.texts == sorted([A[0], *A[2:], *B[1:]]) and is_sound(dataset.folder)
    shown = (dataset.folder / "report.html").read_text()
    assert "22 of 28 records kept" in shown and not any(each in shown for each in (A[1], B[0]))


@pytest.fixture
def dated(run, tmp_path):
    rows = [f"{n},{text},2025-{n + 1:02}-01 00:00,user{n % 3},it,{n}" for n, text in enumerate(A)]
    path = write_lines(tmp_path / "a.csv", ["id,text,created_at,screen_name,lang,likes", *rows])
    flags = {"eval_after": "2025-09-01", "keep_fields": "likes,text", "max_posts_per_author": 3}
    return run(path, **flags)


def test_dates_authors_and_other_columns(dated):
    rows = {row["id"]: row for row in pq.read_table(dated.folder / "corpus").to_pylist()}
    assert {id: row["split"] for id, row in rows.items()} == {
        str(n): "eval" if n == 8 else "train" for n in range(9)
    }
    expected = {"created_at": datetime(2025, 9, 1, tzinfo=UTC), "likes": "8", "raw_text": A[8]}
    assert expected.items() <= rows["8"].items() and rows["8"]["language"] == "it"
    assert rows["8"]["author"] == rows["2"]["author"] != rows["1"]["author"]
    assert "user" not in rows["8"]["author"]
    assert dated.posts("eval") == [dated.encode(A[8])]
    shown = (dated.folder / "report.html").read_text()
    assert all(part in shown for part in ("2025-09", "Languages", "The busiest one"))


def test_no_file_holds_an_identifier_and_the_report_counts_untagged_posts(run, tmp_path):
    private = ["@ada_prova", "example.org/segreto", "347 000 0000", "IT12A1234512345000000012345"]
    post = f"{A[0]} {' e '.join(private)}"
    rows = [f"{post},it", f"RT @bo: {post},it", *(f"{each}," for each in A[1:4])]
    dataset = run(write_lines(tmp_path / "a.csv", ["text,lang", *rows]))
    stored = everything_in(Folder(str(dataset.folder)))
    assert stored["report.html"].count(A[0]) == 4  # Raw, normalized, most copied and left out.
    assert "not known" in stored["report.html"]
    for name, content in stored.items():
        assert not any(each.lower() in content.lower() for each in [*private, str(tmp_path)]), name


@pytest.mark.extended
def test_the_folder_loads_in_hugging_face_datasets(dated, peer_python, tmp_path):
    script = f"import datasets; print(datasets.load_dataset({str(dated.folder)!r}).num_rows)"
    offline = os.environ | {"HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
    printed = subprocess.check_output([peer_python, "-c", script], env=offline, text=True)
    assert printed == "{'train': 8, 'eval': 1}\n"


def test_exact_copies_fall_on_one_side_in_any_dataset(run, tmp_path):
    posts = made_up(60)
    originals = run(write_jsonl(tmp_path / "a.jsonl", posts), eval_fraction=0.3)
    retweets = write_jsonl(tmp_path / "b.jsonl", [f"RT @ada: {each}!" for each in posts])
    copies = run(retweets, output="other", eval_fraction=0.3, dedup="none")
    sides = [{row["id"]: row["split"] for row in each.corpus} for each in (originals, copies)]
    assert sides[0] == sides[1] and set(sides[0].values()) == {"train", "eval"}


def rondine_dataset(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["rondine-dataset", *map(str, arguments)])
    with pytest.raises(SystemExit) as ended:
        command.main()
    return ended.value.code, *capsys.readouterr()


def test_the_command(base, tmp_path, monkeypatch, capsys):
    def say(*arguments):
        return rondine_dataset(monkeypatch, capsys, *arguments, f"--data={base}")

    before = Outputs(base)
    ids = write_lines(tmp_path / "ids.txt", [before.corpus[0]["id"], "absent"])
    status, printed, _ = say("remove", f"--ids={ids}")
    assert not status and "1 of 2" in printed and "already trained have not changed" in printed
    assert "Not found: absent." in printed and "first release" not in printed
    status, printed, _ = say("remove", f"--ids={write_lines(tmp_path / 'none.txt', ['absent'])}")
    assert "Nothing that was listed" in status and "None of them" not in printed
    assert not say("compact")[0] and say("verify")[:2] == (0, f"{base} is sound.\n")
    counts = json.loads(say("info", "--json")[1])["counts"]
    assert (counts["kept"], counts["dropped"]["removed"]) == (
        before.manifest["counts"]["kept"] - 1,
        1,
    )
    (shard := Outputs(base).paths("train")[0]).unlink()
    status, _, complaint = say("verify")
    assert status and complaint == f"{shard} is missing.\n"
    assert "--ids=FILE" in say("remove")[0] and "Usage" in say("vacuum")[0]


@pytest.mark.extended
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("fault", ["a full disk", "Ctrl-C", "no memory"])
def test_a_fault_of_the_machine_is_one_line(base, tmp_path, fault, workers):
    path = write_lines(tmp_path / "in.txt", made_up(5000))
    arguments = [sys.executable, "-m", "beam_pipelines.prepare", f"--input={path}", "--overwrite"]
    arguments += [f"--output={base}", f"--preprocessing={base}", f"--direct_num_workers={workers}"]
    limits = {"a full disk": (resource.RLIMIT_FSIZE, 100_000)}
    if fault == "no memory":  # Every process fails as NumPy does when it gets none.
        (tmp_path / "sitecustomize.py").write_text(_NO_MEMORY)

    def limit():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if fault in limits:
            resource.setrlimit(limits[fault][0], (limits[fault][1],) * 2)

    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    pipes = {"stderr": subprocess.PIPE, "text": True, "env": env, "start_new_session": True}
    with subprocess.Popen(arguments, preexec_fn=limit, **pipes) as process:
        assert process.stderr.readline().startswith("in.txt: text from")
        if fault == "Ctrl-C":
            assert process.stderr.readline().startswith("Reading")
            os.killpg(process.pid, signal.SIGINT)
        said = [line for line in process.stderr if not line.endswith(" s\n")]
    cause = {"a full disk": "File too large", "Ctrl-C": "Interrupted.", "no memory": "memory"}[
        fault
    ]
    assert len(said) == 1 and cause in said[0], said
    assert process.returncode == (130 if fault == "Ctrl-C" else 1)
    assert all("holds the raw posts" in each for each in faults(base))


_NO_MEMORY = """
import numpy
from beam_pipelines.core.cleaning import Cleaner
Cleaner.clean = lambda *_: numpy.ones(2**60, "u1")
"""
