"""Runs the example in each public docstring, in an empty folder, with the iterable pipes in scope."""

import doctest

import pytest

from torchdata import datapipes

OURS = {
    f"{module.__name__}.{name}": value
    for module in (datapipes.iter, datapipes.map, datapipes.utils)
    for name, value in vars(module).items()
    if not name.startswith("_")
    and not name.endswith("Format")
    and getattr(value, "__module__", None) == module.__name__
}


@pytest.mark.parametrize("name", OURS)
def test_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {**vars(datapipes.iter), **vars(datapipes.utils), "__name__": "__main__"}
    # The family packages would hide names that examples use.
    scope = {key: value for key, value in scope.items() if not isinstance(value, type(doctest))}
    example = doctest.DocTestParser().get_doctest(OURS[name].__doc__ or "", scope, name, None, 0)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(example)
    assert result.attempted, f"{name} has no example"
    assert not result.failed
