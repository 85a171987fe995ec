"""Packing documents into rows, and batching by length."""

import itertools
import math
import pickle
from collections import Counter

import numpy as np
import pytest
import torch

from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.iter.items.packing import _LengthBatcher, _Packer


def source(items):
    return IterableWrapper(items, deepcopy=False)


def packed(documents, length, chunk=100, **options):
    rows = _Packer(source(documents), length, chunk=chunk, **options)
    return [{name: values.tolist() for name, values in row.items()} for row in rows]


def documents_of(sizes):
    """Each token is another number, from 1."""
    tokens = itertools.count(1)
    return [list(itertools.islice(tokens, size)) for size in sizes]


def pieces_of(row):
    starts = [index for index, position in enumerate(row["position_ids"]) if position == 0]
    pieces = [row["input_ids"][start:stop] for start, stop in itertools.pairwise([*starts, None])]
    return [piece for piece in pieces if any(piece)]


def sizes_of(kind, count, length):
    rng = np.random.default_rng(0)
    if kind == "skewed":
        return np.clip(rng.lognormal(math.log(length / 8), 1, count), 1, length).astype(int).tolist()
    return rng.integers(1, {"short": 8, "any": length + 1}[kind], count).tolist()


def test_the_form_of_a_row():
    assert packed([[1, 2, 3], [], [4, 5, 6]], 4, pad_id=9) == [
        {"input_ids": [1, 2, 3, 4], "position_ids": [0, 1, 2, 0], "labels": [-100, 2, 3, -100]},
        {"input_ids": [5, 6, 9, 9], "position_ids": [0, 1, 0, 1], "labels": [-100, 6, -100, -100]},
    ]
    assert packed([], 4) == packed([[]], 4, split=False) == []


def test_a_token_that_equals_the_padding_keeps_its_label():
    assert packed([[5, 0]], 3)[0]["labels"] == [-100, 0, -100]


@pytest.mark.parametrize("length", [1, 2, 7, 16])
def test_split_rows_hold_the_tokens_in_order(length):
    documents = documents_of(sizes_of("any", 200, 40))
    rows, tokens = packed(documents, length), list(itertools.chain(*documents))
    assert [token for row in rows for token in row["input_ids"]] == tokens + [0] * (-len(tokens) % length)
    starts = {document[0] for document in documents} | set(tokens[::length])
    assert {piece[0] for row in rows for piece in pieces_of(row)} == starts


@pytest.mark.parametrize("chunk", [1, 7, 1000])
def test_whole_documents_come_once_each(chunk):
    documents = documents_of(sizes_of("any", 200, 16))
    rows = packed(documents, 16, chunk, split=False)
    assert sorted(piece for row in rows for piece in pieces_of(row)) == documents
    assert {len(values) for row in rows for values in row.values()} == {16}


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("kind", ["short", "skewed", "any"])
@pytest.mark.parametrize("length", [128, 1000])
def test_a_default_window_has_little_padding(length, kind, split):
    sizes = sizes_of(kind, window := _Packer.default_window(length), length)
    rows = list(_Packer(source([np.ones(size, np.uint16) for size in sizes]), length, split=split, chunk=window))
    assert 0.97 < sum(sizes) / length / len(rows) <= 1


def test_lists_arrays_and_tensors_collate_alike():
    documents = [[1, 2], (3,), np.array([4, 60_000], np.uint16), torch.tensor([6, 0, 7, 0, 8], dtype=torch.int32)[::2]]
    (batch,) = _Packer(source(documents), 4, chunk=10).batch(2).collate()
    assert batch["input_ids"].tolist() == [[1, 2, 3, 4], [60_000, 6, 7, 8]]
    assert {(values.dtype, values.shape) for values in batch.values()} == {(torch.int64, (2, 4))}


@pytest.mark.parametrize("split", [True, False])
def test_a_source_may_use_its_buffer_again(split):
    def refilled(buffer):
        for number in 1, 2, 3:
            yield buffer.fill_(number)

    assert packed(refilled(torch.zeros(2, dtype=torch.int64)), 6, split=split)[0]["input_ids"] == [1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize(
    "item", ["text", b"ab", 3, None, {"input_ids": [1]}, [1.5], ["a"], [[1], [2, 3]], torch.ones(1, 2, dtype=int)]
)
def test_what_is_no_document_is_refused(item):
    with pytest.raises(TypeError, match=f"pack_sequences takes.*got a {type(item).__name__}"):
        packed([item], 4)


def test_a_whole_document_that_is_too_long_is_refused():
    with pytest.raises(ValueError, match=r"5 tokens, and a row has 4.*split=True"):
        packed([[1] * 5], 4, split=False)


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_packed_rows_have_the_loss_of_their_documents(split, attention):
    transformers = pytest.importorskip("transformers")
    if not transformers.is_torch_available():
        pytest.skip("transformers does not take this torch")
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, initializer_range=1.0, use_cache=False, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    documents = documents_of([5, 1, 7, 3, 6, 4])
    # With `split`, the border between the two rows falls after the fourth document.
    (batch,) = _Packer(source(documents), 16, split=split, chunk=10).batch(2).collate()
    alone = [(model(ids, labels=ids).loss, ids.numel() - 1) for ids in (torch.tensor([each]) for each in documents)]
    expected = sum(loss * count for loss, count in alone if count) / sum(count for _, count in alone)
    torch.testing.assert_close(model(**batch).loss, expected)
    assert not torch.isclose(model(batch["input_ids"], labels=batch["labels"]).loss, expected, rtol=1e-3)


def batched(lengths, max_tokens, chunk=None):
    return _LengthBatcher(source(lengths), max_tokens, len_fn=float, chunk=chunk or len(lengths))


@pytest.mark.parametrize("kind", ["short", "skewed", "any"])
@pytest.mark.parametrize("max_tokens", [128, 1000, 4096])
def test_batches_keep_their_budget_and_have_little_padding(max_tokens, kind):
    lengths = sizes_of(kind, _LengthBatcher.default_window(max_tokens), max_tokens)
    batches = list(batched(lengths, max_tokens))
    padded = [len(batch) * max(batch) for batch in batches]
    assert Counter(itertools.chain(*batches)) == Counter(lengths)
    assert max(padded) <= max_tokens
    assert sum(lengths) / sum(padded) > 0.93
    assert sum(padded) / len(batches) > 0.7 * max_tokens


@pytest.mark.parametrize("shuffle", [True, False])
def test_batches_come_in_no_order_of_length(shuffle):
    lengths = [max(batch) for batch in batched(sizes_of("any", 8000, 90), 1000).set_shuffle(shuffle).set_seed(0)]
    assert abs(np.corrcoef(lengths[:-1], lengths[1:])[0, 1]) < 0.2


def test_rows_come_in_no_order_of_length():
    rows = packed(documents_of(sizes_of("any", 1000, 64)), 64, 1000, split=False)
    lengths = [len(pieces_of(row)[0]) for row in rows]
    assert abs(np.corrcoef(lengths[:-1], lengths[1:])[0, 1]) < 0.2


def test_the_seed_fixes_the_order_of_batches():
    pipe = batched(list(range(100)), 200)
    assert list(pipe.set_seed(1)) == list(pickle.loads(pickle.dumps(pipe)).set_seed(1)) != list(pipe.set_seed(2))


def test_lengths_may_be_zero_or_fractions():
    assert sorted(map(list, batched([0, 1.25, 0, 0, 2.5, 1.0], 2.5))) == [[0, 0, 0], [1.25, 1.0], [2.5]]


@pytest.mark.parametrize("length", [11, -1, math.nan])
def test_a_length_outside_the_budget_is_refused(length):
    with pytest.raises(ValueError, match=f"length {length}, .* which is 10"):
        list(batched([1, length], 10))


def test_a_dict_is_not_measured_by_its_keys():
    with pytest.raises(TypeError, match="len_fn"):
        list(_LengthBatcher(source([{"input_ids": [1] * 20}]), 10, chunk=5))


@pytest.mark.parametrize("value", [0, -1, "8", None, math.inf])
def test_a_bad_budget_is_refused(value):
    with pytest.raises(ValueError, match="max_tokens"):
        batched([1], value)
    with pytest.raises((TypeError, ValueError), match="length"):
        packed([], value)


STAGES = [
    lambda pipe, chunk: _Packer(pipe, 4, chunk=chunk),
    lambda pipe, chunk: _Packer(pipe, 4, split=False, chunk=chunk),
    lambda pipe, chunk: _LengthBatcher(pipe, 4, chunk=chunk),
]


@pytest.mark.parametrize(("chunk", "most"), [(10, (2, 10, 10)), (10**9, (2, 2048, 256))])
def test_an_endless_input_is_gathered_in_bounded_chunks(chunk, most):
    for stage, expected in zip(STAGES, most, strict=True):
        read = itertools.count()
        next(iter(stage(source([number, number] for number in read), chunk)))
        assert next(read) == expected


@pytest.mark.parametrize("stage", STAGES)
def test_a_loader_resumes(stage):
    def make():
        loader = DataLoader2(stage(source(documents_of(sizes_of("any", 40, 4))).shuffle(), 16).map(str))
        loader.seed(0)
        return loader

    with make() as first, make() as second:
        items = iter(first)
        for _ in range(5):
            next(items)
        second.load_state_dict(first.state_dict())
        assert list(second) == list(items) != []
