import json
import time

import pytest
from expecttest import assert_expected_inline

from support.loaders import Local, dispatched, load, numbers, workers
from torchdata.dataloader2 import DataLoader2
from torchdata.dataloader2.graph import list_dps, traverse_dps
from torchdata.dataloader2.stats import Recorder, Stats
from torchdata.datapipes.iter import IterableWrapper


def slow(item):
    time.sleep(0.01)
    return item


def inverse(item):
    return 1 / (item % 5)


def counts(stats):
    return [(stage["name"], stage["items"], stage["skipped"]) for stage in stats["stages"]]


@pytest.mark.parametrize("service", [None, workers()])
def test_stages_are_summed_over_workers_and_epochs(service):
    with DataLoader2(
        numbers(20).map(slow).map_or_skip(inverse).batch(4), reading_service=service, profile=True
    ) as loader:
        assert len(list(loader)) == len(list(loader)) == 4
    stats = json.loads(json.dumps(loader.stats()))
    assert counts(stats)[1:] == [
        ("ShardingFilter", 40, 0),
        ("Mapper(slow)", 40, 0),
        ("MapOrSkip(inverse)", 32, 8),
        ("Batcher", 8, 0),
    ]
    assert stats["skipped"] == 8
    assert stats["stages"][2]["seconds"] >= 0.4
    assert stats["wait_seconds"] > 0
    assert sum(stage["share"] for stage in stats["stages"]) == pytest.approx(1)


def test_own_time_leaves_out_the_inputs(monkeypatch):
    clock = [0]

    def spend(seconds):
        return lambda item: (clock.append(clock.pop() + seconds), item)[1]

    monkeypatch.setattr("torchdata.dataloader2._run.profile.perf_counter", lambda: clock[0])
    loader = DataLoader2(IterableWrapper("ab").map(spend(1)).cycle(1).map(spend(10)).batch(2), profile=True)
    list(loader)
    assert [stage["seconds"] for stage in loader.stats()["stages"]] == [0, 2, 0, 20, 0]


def test_all_processes_and_branches_are_measured_and_the_graph_is_left_as_it_was():
    left, right = dispatched(IterableWrapper(range(6)).map(abs)).fork(2)
    pipe = Local(left.map(str).zip(right).prefetch(2)).map(list)
    with DataLoader2(pipe, reading_service=workers(), profile=True) as loader:
        assert list(loader) == list(loader) == [[str(item), item] for item in range(6)]
        assert len(list_dps(traverse_dps(loader.datapipe))) == 3
    assert [name for name, _, _ in counts(loader.stats())] == [
        *("IterableWrapper", "Mapper(abs)", "ShardingRoundRobinDispatcher"),
        *("Forker[1]", "Forker[0]", "Mapper(str)", "Zipper", "Prefetcher", "Local", "Mapper(list)"),
    ]
    assert {items for _, items, _ in counts(loader.stats())} == {12}


def test_the_table():
    recorder = Recorder()
    recorder.add([((1, 1, "Mapper(decode)"), 1200, 3.0, 2), ((1, 0, "Shuffler"), 1202, 1.0, 0)])
    assert_expected_inline(
        str(Stats(recorder.stats(), left_over=0)),
        """\
stage                 items    own time   share  skipped
Shuffler              1,202     1.000 s   25.0%
Mapper(decode)        1,200     3.000 s   75.0%        2
The training loop waited 0.000 s. Skipped: 2.""",
    )


def test_times_need_profile():
    with pytest.raises(KeyError, match="profile=True"):
        load(numbers(1)).stats()["stages"]
