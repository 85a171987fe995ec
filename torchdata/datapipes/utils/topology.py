"""A flat view of a graph."""

from typing import Any

from torchdata.datapipes.utils.traverse import traverse_dps


def upstream_of(pipe: Any) -> list[tuple[Any, list[Any]]]:
    """`pipe` and each pipe that feeds it, once, with its direct inputs. A pipe comes after all of its inputs."""
    found = []
    seen = set()
    stack = [(node, False) for node in traverse_dps(pipe).values()]
    while stack:
        (current, inputs), expanded = stack.pop()
        if expanded:
            found.append((current, [source for source, _ in inputs.values()]))
        elif id(current) not in seen:
            seen.add(id(current))
            stack.append(((current, inputs), True))
            stack.extend((node, False) for node in inputs.values())
    return found
