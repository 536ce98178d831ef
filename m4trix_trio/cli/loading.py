"""Finding a user's network by `MODULE:NAME`."""

import importlib
import logging
import os
import sys
from pathlib import Path

import click

from m4trix_trio import AgentNetwork, NetworkWiringError


def load(target: str) -> object:
    """A module is looked for in the working folder first. The path of a Python file will do as well."""
    module, _, name = target.rpartition(":")
    if not module or not name:
        raise click.ClickException(f"{target!r} must have the form MODULE:NAME, such as app:network.")
    folder, module = (Path(module).parent, Path(module).stem) if module.endswith(".py") else (os.getcwd(), module)
    sys.path.insert(0, str(folder))
    try:
        loaded = importlib.import_module(module)
    except NetworkWiringError:
        raise
    except (Exception, SystemExit) as error:
        raise click.ClickException(f"{module} cannot be imported: {type(error).__name__}: {error}") from error
    if not hasattr(loaded, name):
        raise click.ClickException(f"{module} has nothing named {name}.")
    return getattr(loaded, name)


def load_networks(target: str) -> list[AgentNetwork]:
    """The network itself, or those of an app that `serve` would take.

    Setup's warnings are not logged, since the caller prints them or has no use for them.
    """
    logging.getLogger("m4trix_trio").setLevel(logging.ERROR)
    if isinstance(loaded := load(target), AgentNetwork):
        return [loaded]
    from .apps import app_for  # it needs the http extra

    return list(dict.fromkeys(each.network for each in app_for(loaded)[1]))
