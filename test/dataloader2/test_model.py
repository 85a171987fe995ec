"""Random sequences of calls on a real loader, against a list."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from support.loaders import Local, dispatched, rotated, workers
from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import IterableWrapper

# It starts hundreds of processes, which takes long from a large one.
pytestmark = pytest.mark.timeout(600)


class Loaders(RuleBasedStateMachine):
    loader = None

    @initialize(
        sizes=st.lists(st.sampled_from([0, 1, 2, 5, 300]), min_size=1, max_size=3),
        dispatch=st.booleans(),
        thread_in_worker=st.booleans(),
        thread_in_main=st.booleans(),
        ahead=st.sampled_from([0, 1, 10]),
    )
    def build(self, sizes, dispatch, thread_in_worker, thread_in_main, ahead):
        shares = [[(worker, index) for index in range(size)] for worker, size in enumerate(sizes)]
        # Padded, so that the dealing gives each worker its share.
        padded = rotated([share + [None] * (max(sizes) - len(share)) for share in shares])
        pipe = dispatched(IterableWrapper(padded)) if dispatch else IterableWrapper(padded).sharding_filter()
        pipe = pipe.filter(bool).prefetch(2) if thread_in_worker else pipe.filter(bool)
        self.pipe = Local(pipe).prefetch(2) if thread_in_main else pipe
        self.service = workers(len(sizes), worker_prefetch_cnt=ahead, main_prefetch_cnt=0)
        self.epoch = rotated(shares)
        self.shut_down_and_start_anew()

    @rule()
    def shut_down_and_start_anew(self):
        self.teardown()
        self.loader = DataLoader2(self.pipe, reading_service=self.service, save_graph=True)
        self.new_epoch()

    @rule()
    def new_epoch(self):
        if self.loader.valid_iterator_id is None or self.is_touched:
            self.left, self.is_paused, self.is_touched = list(self.epoch), False, False
        self.items, self.limit = iter(self.loader), None

    @rule(count=st.sampled_from([1, 2, 7, 1000]))
    def read(self, count):
        self.is_touched = True
        for _ in range(count):
            self.is_paused |= self.limit == 0
            expected = self.left.pop(0) if self.left and not self.is_paused else None
            assert next(self.items, None) == expected
            if expected is None:
                return
            self.counted += 1
            if self.counted == self.limit:
                self.is_paused, self.counted = True, 0

    @rule(limit=st.sampled_from([None, 0, 1, 3]))
    def set_limit(self, limit):
        self.items.limit(limit)
        self.limit, self.counted = limit, 0

    counted = 0

    @precondition(lambda self: self.is_paused)
    @rule()
    def resume(self):
        self.items.resume()
        self.is_paused = False

    @precondition(lambda self: self.left)
    @rule()
    def save_and_restore(self):
        state = self.loader.state_dict()
        self.teardown()
        self.loader = DataLoader2.from_state(state, self.service)
        self.items, self.limit, self.is_paused, self.is_touched = iter(self.loader), None, False, False

    def teardown(self):
        if self.loader is not None:
            self.loader.shutdown()


TestLoaders = Loaders.TestCase
TestLoaders.settings = settings(max_examples=30, stateful_step_count=20)
