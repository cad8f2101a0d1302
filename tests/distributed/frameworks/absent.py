"""Mocks for the packages that a framework imports and the tested path never uses."""

import importlib.abc
import importlib.machinery
import sys
from unittest import mock


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages):
        self.prefixes = tuple(f"{package}." for package in packages)

    def find_spec(self, name, path, target=None):
        if f"{name}.".startswith(self.prefixes):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return mock.MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def mock_packages(packages):
    sys.meta_path.insert(0, _Finder(packages))
