import threading

import pytest

from pydelegate.vision.pipeline import OrderedWorkers

PATIENCE = 60  # seconds; a test only waits this long if it fails


def delivered(items, work, threads=3, into=None):
    into = [] if into is None else into
    OrderedWorkers(work, lambda item, outcome: into.append(outcome), lambda item: False, threads, 1).run(items)
    return into


def test_outcomes_come_in_order_though_the_work_ends_in_reverse():
    done = [threading.Event() for _ in range(4)]
    done[3].set()

    def work(number):
        assert done[number + 1].wait(PATIENCE)
        done[number].set()
        return number

    assert delivered(range(3), work) == [0, 1, 2]


def test_the_reader_is_never_far_ahead():
    outcomes, leads = [], []

    def items():
        for number in range(200):
            leads.append(number - len(outcomes))
            yield number

    assert delivered(items(), str, into=outcomes) == [*map(str, range(200))] and max(leads) <= 3 + 1


def test_an_error_comes_after_the_earlier_outcomes_and_stops_an_endless_source():
    outcomes = []
    with pytest.raises(ZeroDivisionError):
        delivered(range(10**12), lambda number: 60 // (5 - number), into=outcomes)
    assert outcomes == [12, 15, 20, 30, 60]


def test_what_was_read_before_the_source_failed_is_delivered():
    outcomes = []
    with pytest.raises(ZeroDivisionError):
        delivered((60 // (5 - number) for number in range(9)), str, into=outcomes)
    assert outcomes == ["12", "15", "20", "30", "60"]
