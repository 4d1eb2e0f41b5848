from dataclasses import replace

import pytest

from beam_pipelines.errors import UserError
from trainer.finetune import finetune
from trainer.model_folder.folder import ModelFolder
from trainer.training import loop, plan
from trainer.training.collapse import CollapseWatch
from trainer.training.objective import Mean
from trainer.training.schedule import Schedule


def noticed_at(losses, is_pretrained=True):
    """Returns the step at which the run is stopped, if any. A constant answer has a loss of 1."""
    schedule = Schedule(len(losses), 4, 1e-3, 0, len(losses) // 10, "linear")
    watch = CollapseWatch(schedule, 0, is_pretrained)
    for step, loss in enumerate(losses, 1):
        if watch.has_collapsed(step, {"loss": Mean(loss, 1), "frequency_loss": Mean(1.0, 1)}):
            return step
    return None


@pytest.mark.parametrize(
    ("losses", "step"),
    [
        pytest.param([1.0] * 600, 200, id="it never learns"),
        pytest.param([1.0] * 30_000, 3500, id="a long run"),
        pytest.param([0.5] * 300 + [1.0] * 300, 418, id="it learns and then collapses"),
        pytest.param([1.01] * 150 + [0.7] * 450, None, id="a slow start"),
        pytest.param([1.2] * 10, None, id="too short to have learnt"),
        pytest.param([1.2] + [5.0] * 9, 10, id="short and wrecked"),
    ],
)
def test_a_collapse_is_noticed_early_and_a_slow_start_is_not_one(losses, step):
    assert noticed_at(losses) == step


def test_random_weights_are_judged_at_the_end():
    assert noticed_at([1.0] * 600, is_pretrained=False) == 600


@pytest.fixture
def run(classifier, tmp_path):
    length = {"num_train_epochs": None, "num_train_steps": 300, "save_checkpoints_steps": 60}
    return replace(classifier, model_dir=tmp_path / "m", **length)


def test_a_run_that_collapses_at_a_given_rate_stops_early_and_leaves_no_classifier(run):
    with pytest.raises(UserError, match="By step 100,") as stopped:
        finetune(replace(run, learning_rate=3.0))
    assert stopped.value.code == "collapsed"
    with pytest.raises(UserError, match="no finished checkpoint"):
        ModelFolder.at(str(run.model_dir)).best_checkpoint()


@pytest.mark.extended
def test_a_run_that_collapses_at_its_default_rate_starts_again(run, monkeypatch, capsys):
    monkeypatch.setattr(plan, "_scaled_rate", lambda rate, config: 3.0)
    monkeypatch.setattr(loop, "_RATE_DIVISOR", 300)
    assert finetune(replace(run, learning_rate=None)).metrics["macro_f1/topic"] > 0.8
    assert capsys.readouterr().err.count("Starting again at a rate of 0.01.") == 1
    assert ModelFolder.at(str(run.model_dir)).config.training.learning_rate == 0.01
