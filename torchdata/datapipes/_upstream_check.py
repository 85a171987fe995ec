"""Refuses to load inside a torchdata older than 0.10, which has files of the same names as ours."""

import importlib
import re


def _check() -> None:
    try:
        # Not `torchdata.__version__`: old releases import the pipes before they set it.
        version = importlib.import_module("torchdata.version").__version__
    except ImportError:
        return
    if tuple(int(part) for part in re.findall(r"\d+", version)[:2]) < (0, 10):
        raise ImportError(
            f"torchdata-datapipes needs torchdata 0.10 or later, but its files are mixed with those of torchdata "
            f"{version}. To repair this, run `pip uninstall -y torchdata torchdata-datapipes`, then install "
            f"torchdata-datapipes again (`pip install .` in its checkout)."
        )


_check()
