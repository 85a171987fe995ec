"""Items arrive as they were yielded, and stay so."""

import io
import multiprocessing
import resource
import sys
from collections import namedtuple

import numpy
import pytest
import torch

from support.loaders import dispatched, load, numbers
from support.shards import checked_key, sample_keys, write_shards
from torchdata.dataloader2._workers import arena
from torchdata.dataloader2._workers.channel import Channel
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.utils import StreamWrapper

Pair = namedtuple("Pair", "left right")


def tensors(size):
    ramp = torch.arange(size * 24).reshape(size, 2, 3, 4)
    return [
        ramp,
        ramp.to(torch.bfloat16),
        ramp > 5,
        ramp.float().to(memory_format=torch.channels_last),
        ramp.permute(2, 0, 3, 1),
        ramp[:, 1, ::2],
        ramp[-1, -1, -1, -1],
        ramp[:0],
        ramp[:, :1, :1, :1].expand(size, 2, 3, 4),
        torch.complex(ramp.float(), ramp.float()).conj(),
        ramp.float().requires_grad_(),
        torch.nn.Parameter(ramp.float()),
        ramp.to_sparse(),
    ]


def arrays(size):
    ramp = numpy.arange(size * 6).reshape(size, 6)
    return [
        ramp,
        ramp.T,
        ramp[:, ::2],
        ramp[:0],
        ramp.astype(">f4"),
        ramp.astype("datetime64[s]"),
        ramp.astype(object),
        numpy.frombuffer(ramp.tobytes(), "u1"),
        numpy.zeros(size, [("a", "i4"), ("b", "U3")]),
    ]


@pytest.mark.parametrize("size", [2, 5000])
def test_tensors(size):
    with load(IterableWrapper([size]).flatmap(tensors), 1) as loader:
        for got, sent in zip(loader, tensors(size), strict=True):
            torch.testing.assert_close(got, sent, rtol=0, atol=0)
            assert (type(got), got.requires_grad) == (type(sent), sent.requires_grad)
            if not sent.is_sparse and sent.is_contiguous(memory_format=torch.channels_last):
                assert got.stride() == sent.stride()


@pytest.mark.parametrize("size", [2, 50000])
def test_arrays_arrive_writable(size):
    with load(IterableWrapper([size]).flatmap(arrays), 1) as loader:
        for got, sent in zip(loader, arrays(size), strict=True):
            assert numpy.array_equal(got, sent)
            assert got.dtype.newbyteorder("=") == sent.dtype.newbyteorder("=")
            assert got.flags.writeable


def test_other_items():
    items = [None, b"", b"x" * 10**6, bytearray(10**5), "é" * 10**5, Pair([1], {2: 3}), list(range(10**5))]
    assert list(load(IterableWrapper(items), 1)) == items


def reuse(count):
    item = {"tensor": torch.zeros(2), "array": numpy.zeros(10**5)}
    for index in range(count):
        item["index"] = index
        item["tensor"].fill_(index)
        item["array"].fill(index)
        yield item


def test_an_item_is_sent_as_it_was_when_yielded():
    got = load(IterableWrapper([20]).flatmap(reuse), 1)
    assert [(item["index"], item["tensor"][0], item["array"][-1]) for item in got] == [(n, n, n) for n in range(20)]


def large(item):
    return {"tensor": torch.full((50_000 + item % 7 * 20_000,), item), "array": numpy.full(60_000, item)}


def views_of_some(loader):
    return [
        (index, sample["tensor"][5:].numpy(), sample["array"].reshape(-1, 2).T)
        for index, sample in enumerate(loader)
        if index % 9 == 0
    ]


def are_intact(held):
    return len(held) == 12 and all((view == index).all() for index, *views in held for view in views)


@pytest.mark.parametrize("pipe", [numbers(100).map(large), dispatched(IterableWrapper(range(100)).map(large))])
def test_views_of_held_items_outlast_later_epochs_and_the_loader(pipe):
    with load(pipe) as loader:
        held = views_of_some(loader)
        next(iter(loader))
        assert are_intact(views_of_some(loader))
    assert are_intact(held)


def test_shared_memory_is_reused_also_after_abandoned_epochs():
    with load(numbers(300).map(lambda item: torch.full((10**5,), item)), 1) as loader:
        addresses = {next(iter(loader)).data_ptr() for _ in range(50)} | {tensor.data_ptr() for tensor in loader}
    assert len(addresses) < 50


def test_items_go_inline_when_shared_memory_is_full(monkeypatch):
    monkeypatch.setattr(arena, "CAPACITY", 2**21)
    assert are_intact(views_of_some(load(numbers(100).map(large))))


@pytest.mark.parametrize("pipe", [numbers(100).map(large), dispatched(IterableWrapper(range(100)).map(large))])
def test_items_go_inline_when_there_is_no_shared_memory(pipe):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**30, limits[1]))
    try:
        assert arena.create() is None
        assert are_intact(views_of_some(load(pipe)))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_streams_cross_processes(tmp_path):
    shards = IterableWrapper(write_shards(tmp_path, 2, 5)).open_files("rb").load_from_tar().webdataset()
    assert list(map(checked_key, load(dispatched(shards)))) == sample_keys(0, 5) + sample_keys(1, 5)
    (stream,) = load(IterableWrapper([b"abc"]).map(io.BytesIO).map(StreamWrapper), 1)
    assert stream.read() == b"abc"
    stream.autoclose()
    assert stream.closed


def test_an_interrupt_in_a_send_lets_no_two_items_share_memory(monkeypatch):
    real_flush = Channel.flush

    def interrupted(channel):
        monkeypatch.undo()
        first = channel.unsent[0]
        real_flush(channel)
        # As if between the system call and its bookkeeping.
        channel.unsent.append(first)
        raise KeyboardInterrupt

    with load(numbers(100).map(large), 1) as loader:
        items = iter(loader)
        for _ in range(10):
            next(items)
        monkeypatch.setattr(Channel, "flush", lambda channel: channel.unsent and interrupted(channel))
        with pytest.raises(KeyboardInterrupt):
            next(items)
        assert all(
            (sample["tensor"] == index).all() and (sample["array"] == index).all()
            for index, sample in enumerate(list(loader))
        )


def test_a_forked_process_keeps_the_items_that_it_was_given():
    context, children = multiprocessing.get_context("fork"), []
    go = context.Event()

    def check(sample, index):
        # With numpy, because torch's threads do not survive a fork.
        sys.exit(not (go.wait(30) and all((numpy.asarray(value) == index).all() for value in sample.values())))

    def hand_over(sample, index):
        children.append(context.Process(target=check, args=(sample, index), daemon=True))
        children[-1].start()
        assert (sample["tensor"] == index).all()

    with load(numbers(150).map(large), 1) as loader:
        for index, sample in enumerate(loader):
            # Later items use the same blocks again.
            assert all((value == index).all() for value in sample.values())
            if index % 30 == 5:
                hand_over(sample, index)
                sample["array"] += 1
    hand_over(sample, index)
    sample["array"] += 1
    go.set()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 6
