"""What a pipe declares about itself, so that the loader need not guess. See docs/writing-pipes.md."""

import functools
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from torchdata.datapipes._torch_traits import TORCH_TRAITS, same_count

__all__ = ["Cache", "Traits", "declares_state", "is_stock", "same_count", "traits_of"]


class Cache(NamedTuple):
    """How the loader asks whether a pipe replays an earlier pass from memory, and makes it read its input again."""

    is_loaded: Callable[[], bool]
    forget: Callable[[], None]


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a pipe does with its items. The defaults promise nothing that the loader could take a shortcut on.

    >>> Traits(count=same_count, drops=False, holds=False).is_one_for_one
    True

    Attributes:
        input: the attribute that holds the pipe's one input. A `Stage` need not give it.
        body: `body(items)` yields what the pipe makes of `items`. A `Stage` need not give it.
        count: `count(n)` is the number of items that the pipe makes of n, if that is known.
        looks: it looks at its items, or calls a function on them.
        changes: it yields other objects than the very ones that it has read.
        drops: it may leave items out.
        holds: it keeps items, or anything that it has learnt from them, from one output to the next.
        numbers: what it does with an item depends on how many came before.
        repeats: it yields one object more than once.
        reads_ahead: it reads its input before its output is asked for.
        in_order: it calls its functions on one item after another.
        functions: the user's functions that it calls.
        pure: those functions remember nothing from item to item, so a replay may leave them out.
        settings: the arguments that fix the order of its items, as numbers. A checkpoint does not fit other values.
        skipped: `skipped()` is the number of bad items or files that it has left out, over all passes.
        on_resume: `on_resume()` is called before a pass that gets only a part of the epoch's input.
        passes: how often it reads its input in one pass of its own; `math.inf` for no end.
        after_pass: `after_pass(check)` has it call `check()` after each pass of an endless run. None stops that.
        cache: it keeps the items of one pass for the next.
        syncs: it ends the pass on all ranks together.
        total: the length that the user has declared for its output, over all workers.
        lists: it lists data, such as file names, at little cost and with no side effect.
        opens: it turns each name into a (name, stream) pair.
        groups: `groups(pairs)` is the body of a reader of files, split into one iterator for each (name, stream) pair.
        fuses: `fuses(reader)` is the `groups` of such a reader and this stage together, or None.
        seeks: it has a plan and a cursor. Only `SeekableSource` and the pipes built on it declare this.
        writes: it stores its items, so it must get all of them even where its output is dropped.
    """

    input: str | None = None
    body: Callable[[Iterable[Any]], Iterable[Any]] | None = None
    count: Callable[[int], int] | None = None
    looks: bool = True
    changes: bool = True
    drops: bool = True
    holds: bool = True
    numbers: bool = False
    repeats: bool = False
    reads_ahead: bool = False
    in_order: bool = True
    functions: tuple[Callable[..., Any], ...] = ()
    pure: bool = False
    settings: Mapping[str, Any] | None = field(default=None, hash=False)
    skipped: Callable[[], int] | None = None
    on_resume: Callable[[], None] | None = None
    passes: float = 1
    after_pass: Callable[[Callable[[], None] | None], None] | None = None
    cache: Cache | None = None
    syncs: bool = False
    total: int | None = None
    lists: bool = False
    opens: bool = False
    groups: Callable[[Iterable[Any]], Iterable[Iterable[Any]]] | None = None
    fuses: Callable[[Any], Any] | None = None
    seeks: bool = False
    writes: bool = False

    @property
    def is_one_for_one(self) -> bool:
        """Whether the nth item out stands for the nth item in, and for nothing else."""
        return self.count is same_count and not self.holds

    @property
    def is_transparent(self) -> bool:
        """Whether counting its input tells all that it has done between two outputs."""
        return not self.holds and (self.is_one_for_one or not self.reads_ahead)

    @property
    def is_stateless(self) -> bool:
        """Whether it can start at any item of its input."""
        return self.is_transparent and not self.numbers

    @property
    def is_skipping_map(self) -> bool:
        """Whether it is a map that leaves out the items on which it fails."""
        return bool(self.functions and self.skipped)

    @property
    def is_relay(self) -> bool:
        """Whether it only passes items on through a thread, as `prefetch` does."""
        return self.syncs or (self.reads_ahead and self.is_one_for_one and not self.functions)


def traits_of(pipe: Any) -> Traits:
    """The traits of any pipe. A subclass inherits them until it overrides a method through which items are made.

    >>> traits_of(IterableWrapper(range(5)).batch(2)).count(5)
    3
    """
    declare, is_inherited, is_stage = _declaration(type(pipe))  # type: ignore[arg-type]
    traits = Traits() if declare is None else declare(pipe)
    if not is_inherited:
        traits = Traits(**{name: getattr(traits, name) for name in _KEPT})
    if is_stage and traits.body is None:
        return _made({**vars(traits), "input": pipe.input_name, "body": pipe.process_items})
    return traits


def _made(fields: dict[str, Any]) -> Traits:
    """`Traits(**fields)` in a tenth of the time, since every pipe is asked at the start of every epoch."""
    traits = object.__new__(Traits)
    vars(traits).update(fields)
    return traits


# The traits that call for care. A subclass that makes its items in another way probably still has them.
_KEPT = (
    "repeats",
    "reads_ahead",
    "syncs",
    "functions",
    "skipped",
    "on_resume",
    "passes",
    "after_pass",
    "cache",
    "seeks",
    "writes",
)

# Overriding these changes no item.
_HARMLESS = frozenset(
    {"__init__", "__len__", "__repr__", "__str__", "__dir__", "__del__", "__getstate__", "__setstate__"}
    | {"__init_subclass__", "__annotate__", "__annotate_func__", "is_replicable", "state_dict", "load_state_dict"}
)


@functools.lru_cache(maxsize=1024)
def _declaration(cls: type) -> tuple[Callable[[Any], Traits] | None, bool, bool]:
    """The nearest declaration, whether it holds for `cls`, and whether `cls` makes its items in `process_items`."""
    iterates = next((base for base in cls.__mro__ if "__iter__" in vars(base)), object)
    is_stage = "process_items" in vars(iterates) and "input_name" in vars(iterates) and is_stock(iterates)
    defined: set[str] = set()
    for base in cls.__mro__:
        if "declare_traits" in vars(base) or base in TORCH_TRAITS:
            declare = vars(base).get("declare_traits") or (lambda pipe, base=base: _made(TORCH_TRAITS[base](pipe)))
            return declare, not any(hasattr(base, name) for name in defined - _HARMLESS), is_stage
        if base.__module__.startswith("torchdata."):
            continue  # Our own subclasses declare anew where they differ.
        defined.update(
            name
            for name, value in vars(base).items()
            if isinstance(value, (types.FunctionType, property, staticmethod, classmethod))
        )
    return None, False, is_stage


def declares_state(owner: Any) -> bool:
    """Whether a pipe or a callable has `state_dict` and `load_state_dict`."""
    cls = type(owner)
    # What a module inherits gives its weights, and is silent on a counter or a generator.
    asks = getattr(cls, "state_dict", None)
    return callable(asks) and asks is not torch.nn.Module.state_dict and callable(getattr(cls, "load_state_dict", None))


def is_stock(pipe: object) -> bool:
    """Whether this pipe, or class of pipes, is torch's or ours. Their private attributes hold nothing of a user's."""
    return (pipe if isinstance(pipe, type) else type(pipe)).__module__.startswith(("torch.", "torchdata."))
