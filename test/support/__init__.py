"""Code that tests share. It is importable by name, so spawned workers can unpickle what it defines."""
