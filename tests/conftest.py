import os

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # on tiny models, thread synchronization costs more than it saves

import socket
from functools import partial

import dspy
import pytest
from hypothesis import settings

from dspy_l2i import Budget
from dspy_l2i.runtime.retry import Timing
from dspy_l2i.search.optimizer import Optimizer
from tests.support import fakes
from tests.support.server import MockServer

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=True)


@pytest.fixture(autouse=True)
def empty_cache():
    dspy.cache.reset_memory_cache()


@pytest.fixture
def lm():
    """Yield the fake task LM, configured as DSPy's default LM."""
    with dspy.context(lm=(lm := fakes.make_lm(fakes.solve_task))):
        yield lm


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Return the directory of a chat model that replies to every prompt with "reverse", a noun and an adverb."""
    from tests.support.tiny_model import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"), writes_instructions=True)


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    """Return the directory of a chat model with random weights, whose reply depends on the whole prompt."""
    from tests.support.tiny_model import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("random"))


@pytest.fixture(params=["aio", "adain"])
def make_optimizer(request):
    """Return a factory for either optimizer, configured for the fake task: `make_optimizer(metric, budget=...)`."""
    if request.param == "adain":
        return fakes.make_adain
    return partial(fakes.make_aio, request.getfixturevalue("tiny_model"))


@pytest.fixture
def compile_program(make_optimizer):
    """Return a function that compiles with either optimizer, using `lm` as the task LM and as AdaIn's writer."""

    def compile_with_lm(lm, program=None, data=None, *, calls=100, valset=None, **options):
        writer_options = {"prompt_model": None} if make_optimizer is fakes.make_adain else {}
        optimizer = make_optimizer(**{"budget": Budget(calls=calls), **writer_options, **options})
        trainset = data or fakes.make_word_examples(40)
        with dspy.context(lm=lm):
            return optimizer.compile(program or fakes.make_program(), trainset=trainset, valset=valset)

    return compile_with_lm


@pytest.fixture
def server(monkeypatch):
    """Yield a mock provider, and block name resolution for every address that is not a mock provider's."""
    getaddrinfo = socket.getaddrinfo

    def resolve_mock_address(host, port, *args, **options):
        if (host, port) not in MockServer.addresses:
            raise OSError(f"Blocked a connection to {host}:{port}, which is not the address of a MockServer.")
        return getaddrinfo(host, port, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_mock_address)
    with MockServer() as server:
        monkeypatch.setenv("OLLAMA_API_BASE", server.url)
        yield server


@pytest.fixture
def short_retry_delays(monkeypatch):
    """Limit retry delays to milliseconds. Call `short_retry_delays(timeout=seconds)` to also set the retry timeout."""

    def set_retry_timeout(timeout):
        monkeypatch.setattr(Optimizer, "timing", Timing(initial_delay=0.001, max_delay=0.01, retry_timeout=timeout))

    set_retry_timeout(Timing.retry_timeout)
    return set_retry_timeout
