"""What a user finds who reads corpus/ as a folder, at every step of a writer and after its kill."""

import itertools
import os
import shutil
import subprocess

import pytest

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset import compaction
from beam_pipelines.core.dataset.removal import remove
from tests.beam_pipelines.core.dataset import support

COMMANDS = {
    "append": lambda folder: support.stream(support.opened(folder), range(20, 30)),
    "compact": lambda folder: compaction.compact(support.opened(folder)),
    "remove": lambda folder: remove.remove(support.opened(folder), [support.post(1).id], []),
    "overwrite": lambda folder: support.start(folder, range(5, 25), overwrite=True),
}


def seen(folder):
    return sorted(row["id"] for row in support.seen_in(folder))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = Folder(str(tmp_path_factory.mktemp("original")))
    support.stream(support.empty(folder), range(10), range(10, 20))
    return folder


@pytest.mark.parametrize("command", COMMANDS)
def test_no_post_is_seen_twice_or_before_its_commit(original, tmp_path, impatient, command):
    """A copy of the folder between two file operations is what a kill there would leave."""
    folder = Folder(shutil.copytree(original.path, str(tmp_path / "data")))
    before, states, numbers = seen(folder), {}, itertools.count()

    class Watcher(support.Interruptions):
        def before_operation(self, *arguments, **options):
            names = frozenset(
                n for n in folder.files_below() if n.startswith(("corpus", "commits"))
            )
            if names not in states:
                copy = shutil.copytree(folder.path, str(tmp_path / str(next(numbers))))
                states[names] = Folder(copy)

    with Watcher().installed():
        COMMANDS[command](folder)

    assert len(states) > 3 and seen(folder) == support.ids(folder)
    for state in states.values():
        shown, committed = seen(state), support.ids(state)
        assert len(shown) == len(set(shown))
        assert set(shown) <= set(committed) or set(shown) <= set(before)
        support.opened(state)
        assert seen(state) == committed


def test_a_writer_that_is_already_open_publishes_what_a_killed_one_left(folder, monkeypatch):
    survivor = support.empty(folder)
    support.stream(survivor, range(10), range(10, 20))
    with support.Interruptions().installed() as interruptions:
        assert interruptions.run(lambda: COMMANDS["compact"](folder), kill_at="commit+1")
    support.stream(survivor, [20])
    assert seen(folder) == support.ids(folder) and len(seen(folder)) == 21


@pytest.mark.extended
def test_hugging_face_passes_over_what_is_not_committed(original, tmp_path, peer_python):
    folder = Folder(shutil.copytree(original.path, str(tmp_path / "data")))
    with support.Interruptions().installed() as interruptions:
        assert interruptions.run(lambda: COMMANDS["compact"](folder), kill_at="commit+0")
    assert any(name.endswith(".pending") for name in folder.names("corpus"))
    script = (
        "import datasets, sys\n"
        "print([sum(datasets.load_dataset(path).num_rows.values()) for path in sys.argv[1:]])"
    )
    offline = os.environ | {"HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
    command = [peer_python, "-c", script, folder.path, folder.join("corpus")]
    assert subprocess.check_output(command, env=offline, text=True) == "[20, 20]\n"
