"""What our pipes share: how they pickle, and the shape of a stage with one input."""

from collections.abc import Iterable, Iterator
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from torchdata.datapipes._other_loaders import check_other_loaders
from torchdata.datapipes._torch import ITERATION_ATTRIBUTES
from torchdata.datapipes._traits import traits_of

if TYPE_CHECKING:
    from torchdata.datapipes._forms import IterDataPipe, MapDataPipe
else:
    from torch.utils.data import IterDataPipe, MapDataPipe

T_co = TypeVar("T_co", covariant=True)


def _configuration(pipe: "Pipe[Any] | MapPipe[Any]", hook: Any) -> Any:
    left_out = pipe._run_state
    state = {k: v for k, v in vars(pipe).copy().items() if k not in ITERATION_ATTRIBUTES and k not in left_out}
    # torch's own DataLoader finds the graph through this hook.
    return state if hook is None else hook(state)


class Pipe(IterDataPipe[T_co]):
    """An iterable pipe that pickles as its configuration.

    Checkpoints hold pickled pipes, so the names of the other attributes are a stored format.
    """

    # Attributes left out of a pickle. Each needs a default on the class.
    _run_state: ClassVar[tuple[str, ...]] = ()
    # Attributes through which one pass affects the next. A checkpoint keeps their values at the epoch's start.
    _carried: ClassVar[tuple[str, ...]] = ()
    # Public attributes that may hold credentials, bulk data or a connection, and so must stay out of errors.
    _unlisted: ClassVar[tuple[str, ...]] = ()

    def __dir__(self) -> list[str]:
        # To describe a pipe in an error, torch evaluates all that `dir` lists, and prints what is named as an argument.
        return [name for name in super().__dir__() if name not in self._unlisted]

    def __getstate__(self) -> Any:
        if IterDataPipe.getstate_hook is not None or get_spawning_popen() is not None:
            # Another library's loader is among the callers as it walks the graph to seed it, or pickles it for a
            # spawned worker. That worker cannot see the loader later.
            check_other_loaders()
        return _configuration(self, IterDataPipe.getstate_hook)


class Stage(Pipe[T_co]):
    """The base of a pipe that reads one input, once per pass.

    Write `process_items` in place of `__iter__`, and the loader runs it without torch's per-item hook. Return `Traits`
    from a method `declare_traits`, and it gets a length and resumes quickly.

    >>> from torchdata.datapipes import Stage, Traits, same_count
    >>> class Double(Stage):
    ...     def process_items(self, items):
    ...         for item in items:
    ...             yield 2 * item
    ...
    ...     def declare_traits(self):
    ...         return Traits(count=same_count, drops=False, holds=False)
    >>> pipe = Double(IterableWrapper([1, 2]))
    >>> list(pipe), len(pipe)
    ([2, 4], 2)
    """

    # The attribute that holds the input.
    input_name: ClassVar[str] = "source_datapipe"

    def __init__(self, source_datapipe: Any) -> None:
        setattr(self, self.input_name, source_datapipe)

    def __init_subclass__(cls, sized: bool = True, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Not on every stage: programs take a `__len__` method as a sign that `len` will answer.
        if sized and "declare_traits" in vars(cls) and not hasattr(cls, "__len__"):
            cls.__len__ = _declared_length  # type: ignore[method-assign, assignment]

    def process_items(self, items: Iterable[Any]) -> Iterator[T_co]:
        """A generator over `items`, which may be a one-shot iterator and has no length."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[T_co]:
        check_other_loaders()
        yield from self.process_items(getattr(self, self.input_name))


def _declared_length(stage: Stage[Any]) -> int:
    count = traits_of(stage).count
    if count is None:
        raise TypeError(f"{type(stage).__name__} instance doesn't have valid length")
    return count(len(getattr(stage, stage.input_name)))


class MapPipe(MapDataPipe[T_co]):
    """A map-style pipe that pickles as its configuration; see `Pipe`."""

    _run_state: ClassVar[tuple[str, ...]] = ()

    def __getstate__(self) -> Any:
        return _configuration(self, MapDataPipe.getstate_hook)


def publish(namespace: dict[str, Any]) -> None:
    """Make our classes and functions in a public module pickle under its name, so that files can move."""
    public = namespace["__name__"]
    for name, value in namespace.items():
        if getattr(value, "__name__", None) == name and getattr(value, "__module__", "").startswith(public + "."):
            value.__module__ = public
