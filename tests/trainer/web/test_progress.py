"""A run's metrics are thinned out, and its curves are laid out."""

from hypothesis import given
from hypothesis import strategies as st

from tests.trainer.web import stand_ins
from tests.trainer.web.stand_ins import metrics
from trainer.web.progress import LossChart, TrainingProgress


def test_a_long_run_is_thinned_but_keeps_its_ends_and_its_best_checkpoint(tmp_path):
    for step, selection_loss in enumerate([2, 1, 3, None]):
        stand_ins.checkpoint(tmp_path, step=step, selection_loss=selection_loss)
    lines = metrics(range(1, 20_001), "train") + metrics([7], "eval")
    stand_ins.write(tmp_path, {"metrics.jsonl": lines})
    run = TrainingProgress.read(tmp_path)
    assert len(run.train) <= 301
    assert [run.train[0]["step"], run.train[-1]["step"], run.eval[0]["step"]] == [1, 20_000, 7]
    assert run.best.step == 1


@given(st.lists(st.floats(0, 1e6, width=32), min_size=1, max_size=20), st.integers(0, 10**6))
def test_every_point_is_inside_the_axes_and_a_lower_loss_is_lower(losses, steps_left):
    chart = LossChart.lay_out({"train": list(enumerate(losses, 1))}, len(losses) + steps_left)
    across, down = zip(*chart.curves["train"], strict=True)
    assert 0 <= min(across) <= max(across) <= 100
    assert 0 <= min(down) <= max(down) <= 100
    assert down[losses.index(min(losses))] == max(down)
    assert 2 <= len(chart.loss_ticks) <= 7
    assert len(chart.step_ticks) <= 5  # A phone has room for no more.
