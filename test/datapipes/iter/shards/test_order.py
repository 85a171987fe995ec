import hashlib
import itertools
import random

import numpy as np
import pytest

from torchdata.datapipes.iter.shards.order import Line, Share, _hashes, remaining


def share_of(counts, seed, buffer_size, start=0, stop=None):
    return Share(Line(np.array(counts), seed), start, sum(counts) if stop is None else stop, buffer_size)


def test_the_hash_is_splitmix64():
    # The generator's published first outputs for this seed.
    assert _hashes(1234567, np.arange(2)).tolist() == [6457827717110365317, 3203168211198807973]


@pytest.mark.parametrize("seed", range(40))
def test_any_stretch_of_a_share_is_found_without_what_came_before(seed):
    rng = random.Random(seed)
    counts = [rng.choice([0, 1, 7, 300, 2000]) for _ in range(rng.randint(1, 30))] + [1]
    start = rng.randrange(3 * sum(counts))
    size = rng.randint(1, 9000)
    share = share_of(
        counts, rng.choice([None, 0, seed, seed]), rng.choice([1, 2, 50, 1500, 10**6]), start, start + size
    )
    whole = list(share.samples(0, size))
    assert sorted(whole) == list(range(size))
    for _ in range(6):
        first, last = sorted(rng.choice([0, size, *rng.choices(range(size), k=4)]) for _ in range(2))
        assert list(share.samples(first, last)) == whole[first:last]
        needed = [sample for lane in share.needs(first, last) for span in lane for sample in range(*span)]
        assert needed == sorted(whole[first:last])


def test_the_buffer_holds_about_buffer_size_samples():
    share = share_of([5000] * 8, 1, 1000)
    read, held = [start for start, _ in share.lanes], []
    for position, sample in enumerate(share.samples(0, share.size)):
        lane = next(number for number, (_, stop) in enumerate(share.lanes) if sample < stop)
        read[lane] = max(read[lane], sample + 1)
        held.append(sum(read) - sum(start for start, _ in share.lanes) - position)
    assert 950 < np.median(held) < 1050
    assert max(held) < 1150


def test_the_end_of_a_huge_share_is_found_at_once():
    share = share_of([1 << 32] * 1024, 1, 100)
    last = list(share.samples(share.size - 500, share.size))
    assert len(set(last)) == 500
    assert all(any(0 < stop - sample < 1000 for _, stop in share.lanes) for sample in last)


def chain_order(labels, counts, buffer_size, rng):
    """The labels as shuffled shards and torch's shuffle buffer give them."""
    shards = np.split(labels, np.cumsum(counts)[:-1])
    rng.shuffle(shards)
    stream = np.concatenate(shards).tolist()
    buffer, output = stream[:buffer_size], []
    for label in stream[buffer_size:]:
        slot = rng.randrange(buffer_size)
        output.append(buffer[slot])
        buffer[slot] = label
    return output + rng.sample(buffer, len(buffer))


@pytest.mark.parametrize(
    ("shard_size", "label_size"), [(5, 5), (20, 20), (100, 100), (1000, 1000), (10_000, 10_000), (10_000, 200)]
)
def test_mixing_is_no_worse_than_a_shuffle_buffers(shard_size, label_size):
    counts = [shard_size] * (80_000 // shard_size)
    labels = np.arange(80_000) // label_size
    share = share_of(counts, 0, 1000)
    places = [share.line.place_of(start) for start in range(0, 80_000, shard_size)]
    on_line = np.concatenate([labels[p.shard * shard_size :][:shard_size] for p in places])

    def distinct(order):
        return np.mean([len(set(order[start : start + 64])) for start in range(0, len(order), 64)])

    ours = distinct(on_line[list(share.samples(0, share.size))].tolist())
    assert ours >= distinct(chain_order(labels, counts, 1000, random.Random(0)))


def test_the_order_never_changes():
    # Checkpoints hold positions in this order. If this fails, they would resume with samples lost and repeated.
    share = share_of([3, 0, 8, 5, 4], 7, 4, 22, 37)
    assert [share.line.place_of(sample).shard for sample in range(20, 40, 3)] == [0, 2, 2, 2, 3, 3, 4]
    assert list(share.samples(0, 15)) == [2, 1, 3, 10, 9, 0, 5, 6, 12, 7, 13, 8, 4, 11, 14]
    digest = hashlib.sha256()
    for counts, buffer_size in itertools.product([[9000, 11, 5000] * 3, [13] * 900, [200] * 90], [2, 1000, 20_000]):
        share = share_of(counts, 2**64 - 1, buffer_size, 10**9, 10**9 + 30_000)
        digest.update(repr((share.line.place_of(10**9), share.lanes, list(share.samples(0, 30_000)))).encode())
    assert digest.hexdigest()[:16] == "e1f36fc3da3f7257"


def test_what_is_left_is_laid_end_to_end_and_cut_evenly():
    assert remaining(10, [[1, 2]], 1) == [(1, 2, 5)]
    assert [remaining(10, [[1, 2], [0, 0, 1]], share) for share in range(3)] == [[(0, 1, 3)], [(0, 3, 5)], [(1, 3, 5)]]
    assert remaining(10, [[1, 2], [1, 2, 1], [0]], 0) == [(0, 2, 3), (1, 3, 5)]


@pytest.mark.parametrize("cuts", [[[6, 0]], [[0, -1]], [[5, 4], [1, 0]]])
def test_a_position_outside_a_share_is_refused(cuts):
    with pytest.raises(ValueError, match="cannot resume after"):
        remaining(10, cuts, 0)
