"""The keeping of model folders, locally and in a bucket. No model is trained."""

import contextlib
import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from beam_pipelines.core.base.files import Folder, match
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.errors import UserError
from tests.trainer import toys
from trainer.model_folder import lease
from trainer.model_folder.checkpoints import (
    OPTIMIZER,
    WEIGHTS,
    Details,
    State,
    checkpoint_name,
    to_safetensors,
)
from trainer.model_folder.folder import ModelFolder, converted_files, new_scores

PREPROCESSING = Preprocessing.plain(toys.TOKENIZER)


@pytest.fixture(params=["local", "bucket"])
def empty(request, tmp_path):
    local = request.param == "local"
    return ModelFolder.at(str(tmp_path / "model") if local else request.getfixturevalue("bucket"))


@pytest.fixture
def folder(empty):
    empty.begin(toys.config(), PREPROCESSING)
    return empty


def save(folder, step, selection_loss=None, keep=2, task="old"):
    arrays = {"x": np.full(64, step)}
    folder.save(State(step, 0, selection_loss, task), {WEIGHTS: arrays, OPTIMIZER: arrays}, keep)


def steps(folder):
    return [each.state.step for each in folder.checkpoints.listed()[0]]


def flip(folder, name, place=-8, bit=1):
    content = bytearray(folder.read(name))
    content[place % len(content)] ^= bit
    folder.write(name, bytes(content))


def contents(folder):
    names = [file.path.removeprefix(f"{folder.path}/") for file in match(folder.path)]
    return {name: folder.read(name) for name in names}


class Killed(BaseException):
    pass


@contextlib.contextmanager
def dying_after(operations):
    """No write or deletion happens after so many, not even one that would clean up."""
    count = itertools.count()

    def mortal(operation):
        def call(*arguments, **keywords):
            if next(count) >= operations:
                raise Killed
            return operation(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        for name in ("write", "delete"):
            patch.setattr(Folder, name, mortal(getattr(Folder, name)))
        yield


@pytest.mark.parametrize(("first_loss", "kept"), [(0.97, [3]), (0.9, [1, 3])])
def test_the_last_checkpoint_is_the_model_unless_another_is_clearly_better(
    folder, first_loss, kept
):
    for step, loss in enumerate([first_loss, 1.1, 1.0], 1):
        state = State(step, 0, loss, settings={"num_train_steps": 3}, selection_margin=0.05)
        folder.save(state, {WEIGHTS: {}, OPTIMIZER: {}}, keep=1)
    assert steps(folder) == kept
    assert folder.best_checkpoint().state.step == kept[0]


def test_the_safetensors_library_reads_what_is_written():
    matrix = np.arange(6, dtype=np.float32).reshape(2, 3)
    arrays = {"transposed": matrix.T, "scalar": np.float32(3), "empty": matrix[:0], "é": matrix}
    np.testing.assert_equal(safetensors.numpy.load(to_safetensors(arrays, {"a": "b"})), arrays)


def test_the_last_few_checkpoints_and_the_best_are_kept(folder):
    mine = ["checkpoints/notes.txt", "checkpoints/step-00000001/notes.txt"]
    for step, selection_loss in enumerate([5.0, 1.0, 4.0, None, 3.0, 2.0], 1):
        save(folder, step, selection_loss)
        for name in mine if step == 1 else ():
            folder.write(name, b"mine")
    assert steps(folder) == [2, 5, 6]
    assert len(folder.names("checkpoints")) == 5 and all(map(folder.exists, mine))
    assert folder.best_checkpoint().read(WEIGHTS)["x"][0] == 2

    for step, selection_loss, best in [(7, None, 2), (8, 9.0, 8)]:
        save(folder, step, selection_loss, task="other")
        assert folder.best_checkpoint().state.step == best
    assert steps(folder) == [2, 7, 8]
    for step in range(9, 14):
        save(folder, step, 1.0, keep=1, task=str(step))
    assert steps(folder) == [11, 12, 13]


def test_a_damaged_checkpoint_is_passed_over_by_name_and_costs_no_sound_one(folder, capsys):
    for step in (1, 2, 3):
        save(folder, step, 1 / step, keep=3)
    flip(folder, name := f"{checkpoint_name(3)}/{WEIGHTS}")
    assert folder.best_checkpoint().state.step == folder.checkpoint_to_resume().state.step == 2
    told = f"{folder.join(name)} is damaged, so that checkpoint is passed over.\n"
    assert capsys.readouterr().err == told
    save(folder, 4, 9.0, keep=1)
    assert steps(folder) == [2, 3, 4]


def test_no_flipped_bit_changes_what_is_read(tmp_path):
    folder = ModelFolder.at(str(tmp_path))
    save(folder, 1, 0.25)
    state = folder.checkpoints.latest().checkpoint.state

    @given(st.sampled_from([WEIGHTS, OPTIMIZER, "state.json"]), st.integers(0), st.integers(0, 7))
    def check(file, place, bit):
        flip(folder, name := f"{checkpoint_name(1)}/{file}", place, 1 << bit)
        os.utime(folder.join(name), (next(times),) * 2)  # Flips come faster than the clock ticks.
        try:
            found, faults = folder.checkpoints.latest()
            assert (file, found.state) == ("state.json", state) if found else name in faults[0]
        except UserError as error:
            assert "Upgrade Rondine" in str(error)
        flip(folder, name, place, 1 << bit)

    times = itertools.count()
    check()


@pytest.mark.parametrize("state", [b"", b"[]", b'{"format_version": 1}', None])
def test_a_run_never_starts_again_over_weights_whose_state_is_lost(folder, state):
    save(folder, 5)
    name = f"{checkpoint_name(5)}/state.json"
    folder.delete([name]) if state is None else folder.write(name, state)
    for use in (folder.checkpoint_to_resume, folder.best_checkpoint):
        with pytest.raises(UserError, match=f"{name} is (damaged|missing)"):
            use()
    save(folder, 6, keep=1)
    assert folder.exists(f"{checkpoint_name(5)}/{WEIGHTS}")


def test_weights_ahead_of_the_run_are_never_lost(folder):
    for step in (10, 20):
        save(folder, step)
    folder.delete([f"{checkpoint_name(20)}/{OPTIMIZER}"])
    weights = folder.read(f"{checkpoint_name(20)}/{WEIGHTS}")
    save(folder, 15, keep=1)
    assert steps(folder) == [15, 20]
    folder.save(State(20), {WEIGHTS: {}, OPTIMIZER: {}}, keep=1)
    assert folder.checkpoint_to_resume().read(WEIGHTS) == {}
    assert weights in contents(folder).values()


@pytest.mark.parametrize("step", [1, 2])
def test_a_link_to_a_backup_is_removed_and_not_followed(tmp_path, step):
    folder = ModelFolder.at(str(tmp_path / "model"))
    save(folder, 1)
    backup = Path(shutil.move(link := folder.join(checkpoint_name(1)), tmp_path / "backup"))
    os.symlink(backup, link)
    before = contents(Folder(str(backup)))
    save(folder, step, 1.0, keep=1)
    assert not os.path.islink(link)
    assert contents(Folder(str(backup))) == before


def test_a_kill_anywhere_in_saving_leaves_a_sound_run_and_no_litter(tmp_path, capsys):
    for operations in range(22):
        folder = ModelFolder.at(str(tmp_path / str(operations)))
        folder.begin(toys.config(), PREPROCESSING)
        saved = 0
        with dying_after(operations):
            for step in (1, 2):
                save(folder, step, keep=1)
                saved = step
        resumed = folder.checkpoint_to_resume()
        assert (resumed.read(WEIGHTS)["x"][0] if resumed else 0) in (saved, saved + 1)
        save(folder, 3, keep=1)
        assert folder.names("checkpoints") == [checkpoint_name(3)]
    assert saved == 2
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("name", PREPROCESSING.files)
def test_changed_preprocessing_is_refused_by_name(folder, name):
    flip(folder, name)
    with pytest.raises(UserError, match=f"{name} (is|has) "):
        _ = folder.preprocessing


def test_a_checkpoint_of_a_later_release_is_refused(folder):
    save(folder, 1)
    folder.write(f"{checkpoint_name(1)}/state.json", json.dumps({"format_version": 9}).encode())
    with pytest.raises(UserError, match="Upgrade Rondine"):
        folder.best_checkpoint()


def test_a_state_is_stored_under_the_keys_of_earlier_releases(folder):
    state = State(1, selection_loss=0.5, details=Details(max_seq_length=20, teacher="big"))
    folder.save(state, {WEIGHTS: {}}, keep=1)
    stored = json.loads(folder.read(f"{checkpoint_name(1)}/state.json"))
    assert stored["badness"] == 0.5 and "selection_loss" not in stored
    assert stored["details"] == {"max_seq_length": 20, "teacher": "big"}
    assert folder.best_checkpoint().state == state


def test_unknown_keys_in_a_state_are_ignored(folder):
    save(folder, 1)
    name = f"{checkpoint_name(1)}/state.json"
    sizes = json.loads(folder.read(name))["sizes"]
    record = {"format_version": 1, "step": 1, "sizes": sizes, "unknown": 1}
    folder.write(name, json.dumps(record | {"details": {"pooling": "cls", "unknown": 1}}).encode())
    assert folder.best_checkpoint().state == State(1, details=Details(pooling="cls"))


def test_scores_are_read_only_for_their_own_step(folder):
    assert folder.read_scores(3) == {}
    folder.write_scores(new_scores(3) | {"eval": {"rows": 5}})
    assert folder.read_scores(3) == {"format_version": 1, "step": 3, "eval": {"rows": 5}}
    assert folder.read_scores(3) == json.loads(folder.read("scores.json"))
    assert folder.read_scores(4) == {}


FILES = converted_files(toys.config(), PREPROCESSING, {"x": np.ones(3)}, Details())


def test_filling_leaves_nothing_on_a_full_disk(empty, monkeypatch):
    def write(self, name, content, write=Folder.write, **keywords):
        if name.endswith("state.json"):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, name, content, **keywords)

    monkeypatch.setattr(Folder, "write", write)
    with pytest.raises(OSError, match="No space"):
        empty.fill(FILES)
    assert empty.is_empty()


@pytest.mark.parametrize("operations", [1, 3, len(FILES)])
def test_filling_is_done_again_after_a_kill(empty, operations):
    with dying_after(operations):
        empty.fill(FILES)
    assert not empty.exists("config.json")
    empty.fill(FILES)
    assert contents(empty) == FILES
    with pytest.raises(UserError, match="not an empty folder"):
        empty.fill(FILES)


def test_a_dead_trainers_lease_is_taken_and_one_that_wakes_writes_nothing(bucket, monkeypatch):
    monkeypatch.setattr(lease, "_SECONDS_BETWEEN_RENEWALS", 0.001)
    monkeypatch.setattr(lease.Lease, "_keep_renewing", lambda *_: None)
    paused, second = ModelFolder.at(bucket), ModelFolder.at(bucket)
    with contextlib.ExitStack() as holding:
        with paused.lock():
            holding.enter_context(second.lock())
            for write in (lambda: save(paused, 1), lambda: paused.write_metrics([])):
                with pytest.raises(UserError, match="has taken over"):
                    write()
        save(second, 2)
    assert second.names("") == ["checkpoints"] and steps(second) == [2]
