"""Turns a serialized `tf.train.Example` or `SequenceExample` into tensors and bytes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchdata.datapipes._optional import require

TFRecordExample = dict[str, Any]
TFRecordExampleSpec = dict[str, tuple[Sequence[int] | None, torch.dtype | None] | None]

# Fields are numbered from 1. A map is, on the wire, a list of key-value entries, and an Example is a SequenceExample
# with only a context.
_MESSAGES = {
    "Bytes": ["repeated bytes value"],
    "Floats": ["repeated float value"],
    "Integers": ["repeated int64 value"],
    "Feature": ["oneof Bytes bytes", "oneof Floats float32", "oneof Integers int64"],
    "Steps": ["repeated Feature steps"],
    "NamedFeature": ["optional string name", "optional Feature feature"],
    "NamedSteps": ["optional string name", "optional Steps sequence"],
    "Context": ["repeated NamedFeature entries"],
    "Sequences": ["repeated NamedSteps entries"],
    "Example": ["optional Context context", "optional Sequences sequences"],
}


class BadRecord(Exception):
    """What is wrong with a record. The loader adds where it is."""


def _protobuf(module: str) -> Any:
    return require(f"google.protobuf.{module}", extra="tfrecord", needed_by="TFRecordLoader")


@functools.cache
def message_classes() -> dict[str, Any]:
    """Built at run time, so that it suits any protobuf, and in its own pool, so that it can live beside TensorFlow."""
    file = _protobuf("descriptor_pb2").FileDescriptorProto(name="example.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, (label, kind, name) in enumerate(map(str.split, fields), start=1):
            field = message.field.add(name=name, number=number)
            field.label = field.LABEL_REPEATED if label == "repeated" else field.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            if label == "oneof":
                field.oneof_index = 0
                if not message.oneof_decl:
                    message.oneof_decl.add(name="kind")
    pool = _protobuf("descriptor_pool").DescriptorPool()
    pool.Add(file)
    # protobuf 4 crashes on a nested message whose class has been collected, so all are kept.
    return _protobuf("message_factory").GetMessageClassesForFiles([file.name], pool)


def check_spec(spec: Any) -> None:
    rule = "TFRecordLoader's `spec` must map names to None or to (shape, dtype), such as ((-1, 4), torch.int32)"
    if not isinstance(spec, Mapping):
        raise TypeError(f"{rule}, but it is a {type(spec).__name__}.")
    for name, wanted in spec.items():
        if wanted is not None and not (isinstance(wanted, Sequence) and len(wanted) == 2):
            raise TypeError(f"{rule}, but {name!r} has {wanted!r}.")


def _value(feature: Any) -> Any:
    kind = feature.WhichOneof("kind")
    if kind is None or kind == "bytes":
        return list(feature.bytes.value)
    return torch.from_numpy(np.array(getattr(feature, kind).value, dtype=kind))


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if not isinstance(value, list):
        raise TypeError("it holds bytes, whose dtype is None")
    return torch.stack([_as_tensor(step) for step in value]) if value else torch.empty(0)


def _conform(value: Any, shape: Any, dtype: Any) -> Any:
    steps = value if isinstance(value, list) else [value]
    if isinstance(dtype, torch.dtype) or (shape is not None and any(map(torch.is_tensor, steps))):
        tensor = _as_tensor(value)
        tensor = tensor if shape is None else tensor.reshape(shape)
        cast = tensor.to(dtype) if isinstance(dtype, torch.dtype) else tensor
        if not (cast.is_floating_point() or cast.is_complex() or cast.to(tensor.dtype).equal(tensor)):
            raise ValueError("it has a fraction, or a value out of that type's range")
        return cast
    if shape is None:
        return value
    flat = [item for step in steps for item in (step if isinstance(step, list) else [step])]
    return np.array(flat, dtype=object).reshape(shape).tolist()


def _message(record: bytes) -> Any:
    try:
        message = message_classes()["Example"].FromString(record)
    except _protobuf("message").DecodeError:
        message = None
    # A message of another type may parse, into fields that are all unknown.
    if message is None or (record and not message.ListFields()):
        raise BadRecord("it is not a tf.train.Example or SequenceExample.")
    return message


def parse_example(record: bytes, spec: TFRecordExampleSpec | None) -> TFRecordExample:
    message = _message(record)
    example = {
        entry.name: _value(entry.feature) for entry in message.context.entries if spec is None or entry.name in spec
    }
    for entry in message.sequences.entries:
        if spec is None and entry.name in example:
            raise BadRecord(f"{entry.name!r} is both a context feature and a sequence. A `spec` selects the first.")
        if spec is None or (entry.name in spec and entry.name not in example):
            example[entry.name] = [_value(step) for step in entry.sequence.steps]
    for name, wanted in (spec or {}).items():
        if name not in example:
            present = sorted(entry.name for entry in (*message.context.entries, *message.sequences.entries))
            raise BadRecord(f"it is missing some required keys: `spec` has {name!r}, and the example has {present}.")
        try:
            example[name] = _conform(example[name], *wanted or (None, None))
        except (RuntimeError, TypeError, ValueError) as error:
            raise BadRecord(f"feature {name!r} does not fit {wanted} in `spec`: {error}.") from None
    return example
