"""A board that rounds every tie the other way raises no alarm."""

import numpy as np
import pytest

from pydelegate.simulator.engines.reference.numbers import Ties, round_shift, rounding, to_integers
from pydelegate.verify.cases.builder import GraphBuilder
from synthetic.graphs import model_of
from tests.support.checked import board_with, start
from tests.support.shared import corpus_model, needs_shared


@pytest.mark.parametrize(
    ("ties", "rounded"),
    [(Ties.EVEN, [-2, 0, 0, 2]), (Ties.ODD, [-1, -1, 1, 1]), (Ties.UP, [-1, 0, 1, 2]), (Ties.DOWN, [-2, -1, 0, 1])],
)
def test_each_way_to_round(ties, rounded):
    quarters = np.array([-6, -2, 2, 6, -5, 3, 4])
    with rounding(ties):
        assert round_shift(quarters, 2).tolist() == to_integers(quarters / 4).tolist() == [*rounded, -1, 1, 1]
        assert round_shift(quarters, 0).tolist() == quarters.tolist()


def test_a_tie_that_a_table_widens(tmp_path, monkeypatch, capsys):
    """A table's input is a whole number. Where that is small, one more is many of a float's steps."""
    builder, board = GraphBuilder("float32"), board_with("rknpu", odd_ties=True)
    factor = builder.tensor((1,), "float32", data=np.float32([2**-8]))
    small = builder.node("MUL", [builder.value(), factor], builder.value())
    model = model_of(builder.graph(builder.node("TANH", [small], builder.value())))
    assert start(board, model, tmp_path, fp16=1).state.turned_off == {} and not capsys.readouterr().err
    monkeypatch.setattr("pydelegate.verify.shadow.rounding", lambda ties: rounding(Ties.EVEN))
    assert start(board, model, tmp_path / "other", fp16=1).state.turned_off


@pytest.mark.parametrize("name", ["kws_ref_model", "face_detection_short_range"])
@needs_shared
def test_small_corpus_models(name, tmp_path, capsys):
    started = start(board_with("rknpu", odd_ties=True), corpus_model(name), tmp_path, fp16=1)
    assert started.submits > 20 and started.state.turned_off == {} and "pydelegate" not in capsys.readouterr().err
