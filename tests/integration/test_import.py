"""Side effects of importing the package, checked in a new process."""

import subprocess
import sys

import dspy_l2i

SCRIPT_PRELUDE = """
import logging, os, random, signal, sys, threading, warnings

def settings():
    return (
        dict(os.environ), list(warnings.filters), warnings.showwarning, list(logging.root.handlers), logging.root.level,
        random.getstate(), signal.getsignal(signal.SIGINT), sys.excepthook, sys.stdout, sys.stderr, list(sys.path),
        list(sys.meta_path), sys.getrecursionlimit(), threading.active_count(),
    )

def no_network(event, args):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        print(event, args, flush=True)
        os._exit(1)

sys.addaudithook(no_network)
"""


def assert_script_succeeds(script):
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT_PRELUDE + script], capture_output=True, text=True, timeout=300
    )
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")


def test_import_loads_no_dependency_opens_no_socket_and_changes_no_setting():
    assert_script_succeeds("""
before, modules, events = settings(), set(sys.modules), []
sys.addaudithook(lambda event, args: events.append(event))
import dspy_l2i
assert settings() == before
assert not [event for event in events if event.startswith("socket.")]
assert {name.split(".")[0] for name in set(sys.modules) - modules} - sys.stdlib_module_names == {"dspy_l2i"}
""")


def test_adain_serving_and_reports_import_no_torch_and_leave_dspy_unchanged():
    assert_script_succeeds("""
import dspy
from dspy.clients import execution
before = dict(dspy.settings.config), dict(vars(execution)), dict(os.environ), list(logging.root.handlers)
from dspy_l2i import AdaInOptimizer, Budget, InstructionRouter, PlainAdapter, Report, load, to_plain
assert (dict(dspy.settings.config), dict(vars(execution)), dict(os.environ), list(logging.root.handlers)) == before
str(Report("X"))
assert not {"torch", "transformers", "sentence_transformers", "litellm", "matplotlib"} & set(sys.modules)
Report("X")._repr_html_()
assert "matplotlib.pyplot" not in sys.modules
""")


def test_every_public_name_resolves():
    assert [getattr(dspy_l2i, name).__name__ for name in dspy_l2i.__all__] == dspy_l2i.__all__
    assert not hasattr(dspy_l2i, "Optimiser")
