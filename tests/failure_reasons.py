"""A pytest plugin for `tests.planted_bugs`. It writes a failed test's verdict and reason to `reason.txt`.

A bug that merely breaks the code proves nothing about the tests. So a failure is refused unless it is an assertion or
one of the package's own errors. The runtime turns most exceptions into an agent's error or a store error, which a later
assertion then trips over, so `--watch-for-mistakes` also traces what is raised inside the package.
"""

import sys
import threading
import traceback
from pathlib import Path

import pytest

PACKAGE = str(Path(__file__).parent.parent / "m4trix_trio")
#: These exact types. The package's own errors may derive from them.
MISTAKES = {NameError, UnboundLocalError, AttributeError, TypeError, ImportError, ModuleNotFoundError}

mistakes = []


def pytest_addoption(parser):
    parser.addoption("--watch-for-mistakes", action="store_true")


def pytest_runtest_call(item):
    if item.config.getoption("--watch-for-mistakes"):
        threading.settrace(trace_call)
        sys.settrace(trace_call)


def pytest_runtest_teardown():
    threading.settrace(None)
    sys.settrace(None)


def trace_call(frame, event, argument):
    if frame.f_code.co_filename.startswith(PACKAGE):
        frame.f_trace_lines = False
        return trace_exception
    return None


def trace_exception(frame, event, argument):
    if event == "exception" and argument[0] in MISTAKES and not mistakes:
        mistakes.append(describe(argument[1], argument[2]))
    return trace_exception


def pytest_runtest_makereport(item, call):
    if call.excinfo is None or call.excinfo.errisinstance(pytest.skip.Exception):
        return
    errors = leaves(call.excinfo.value)
    unsound = mistakes + [describe(each, each.__traceback__) for each in errors if not is_sound(each)]
    report = f"REFUSED {unsound[0]}" if unsound else f"caught {describe(errors[0], errors[0].__traceback__)}"
    (item.config.rootpath / "reason.txt").write_text(report)


def leaves(error):
    if isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in leaves(each)]
    return [error]


def is_sound(error):
    return isinstance(error, AssertionError) or type(error).__module__.startswith("m4trix_trio")


def describe(error, frames):
    place = traceback.extract_tb(frames)[-1:]
    where = "".join(f" ({Path(each.filename).name}:{each.lineno})" for each in place)
    text = str(error).split("\nassert ")[0]  # pytest adds the expression to an assertion's message
    return f"{type(error).__name__}: {' '.join(text.split())[:240]}{where}"
