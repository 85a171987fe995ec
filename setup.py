"""For tools that still call setup.py. All metadata is in pyproject.toml."""

from setuptools import setup

setup()
