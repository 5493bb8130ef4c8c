"""Where an operation has two lowerings, the cost of a task decides between them."""

import pytest

from pydelegate.compiler.lower.basics import BROADCAST
from pydelegate.compiler.ops.average import AVERAGE
from synthetic.nets import Net
from tests.support.running import assert_matches_reference, computing_tasks, delegated
from tests.support.targets import retarget


def added_to_each_row(net):
    return net.binary("ADD", net.input((1, 40, 100, 32)), net.input((1, 40, 1, 32)))


def mean_of_each_image(net):
    return net.mean(net.input((24, 14, 14, 64)))


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize(("build", "strategy"), [(added_to_each_row, BROADCAST), (mean_of_each_image, AVERAGE)])
@pytest.mark.parametrize(("task_ms", "takes_many_tasks"), [(0, True), (0.5, False)])
def test_many_small_tasks_are_chosen_only_where_tasks_are_cheap(
    monkeypatch, dtype, build, strategy, task_ms, takes_many_tasks
):
    retarget(monkeypatch, task_ms=task_ms)
    net = Net(0, dtype)
    model = net.build(build(net))
    tasks = computing_tasks(delegated(model, policy="all", fp16=1)[1])
    assert (sum(strategy.name in task.strategies for task in tasks) >= 24) == takes_many_tasks
    assert_matches_reference(model, 1, relative=dtype == "float32", fp16=1)
