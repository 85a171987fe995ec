"""torch's default collation, without its loss of the fields that a batch's first sample lacks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.utils.data import default_collate
from torch.utils.data.datapipes.iter import Mapper

_NESTED = (Mapping, list, tuple)


def _check_fields(values: Sequence[Any], place: str) -> None:
    first = values[0]
    if isinstance(first, Mapping):
        names: Any = first.keys()
        odd = {name for value in values if isinstance(value, Mapping) for name in value.keys() ^ names}
    else:
        names = range(len(first))
        # torch compares the lengths of other sequences itself.
        longest = max(map(len, values)) if hasattr(first, "_fields") else 0
        odd = set(range(len(first), longest))
    if odd:
        fields = ", ".join(sorted(f"{place}[{name!r}]" for name in odd))
        raise ValueError(
            f"`collate` got a batch in which only some samples have {fields}. Give all samples the same fields in a "
            "`map`, or pass a `collate_fn` that fills the gaps."
        )
    for name in names:
        if isinstance(first[name], _NESTED):
            try:
                column = [value[name] for value in values]
            except (LookupError, TypeError):
                return  # The samples differ in another way, which torch reports.
            _check_fields(column, f"{place}[{name!r}]")


def collate_all_fields(batch: Any) -> Any:
    """`default_collate(batch)`, or an error that names the fields which only some samples have."""
    if isinstance(batch, (list, tuple)) and batch and isinstance(batch[0], _NESTED):
        _check_fields(batch, "sample")
    return default_collate(batch)


def mend_collation(graph: Iterable[Any]) -> None:
    """Have each stage of a loader's graph that calls `default_collate` check its batches. torch is not patched."""
    for pipe in graph:
        # Not `isinstance`, which is slow for torch's pipes.
        if Mapper in type(pipe).__mro__ and pipe.fn is default_collate:
            pipe.fn = collate_all_fields
