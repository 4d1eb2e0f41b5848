import pytest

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
