"""DSPy optimizers that learn to instruct. Public names are imported lazily, on first access."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dspy_l2i.adain.config import AdaInConfig as AdaInConfig
    from dspy_l2i.adain.optimizer import AdaInOptimizer as AdaInOptimizer
    from dspy_l2i.aio.config import AIOConfig as AIOConfig
    from dspy_l2i.aio.engineer import InstructionEngineer as InstructionEngineer
    from dspy_l2i.aio.optimizer import AIOOptimizer as AIOOptimizer
    from dspy_l2i.comparison.result import Comparison as Comparison
    from dspy_l2i.comparison.runner import compare as compare
    from dspy_l2i.errors import L2IError as L2IError
    from dspy_l2i.local.adapter import PlainAdapter as PlainAdapter
    from dspy_l2i.local.lm import LocalLM as LocalLM
    from dspy_l2i.report.report import Report as Report
    from dspy_l2i.routing.export import export_messages as export_messages
    from dspy_l2i.routing.loading import load as load
    from dspy_l2i.routing.loading import to_plain as to_plain
    from dspy_l2i.routing.router import InstructionRouter as InstructionRouter
    from dspy_l2i.runtime.budget import Budget as Budget

_MODULE_BY_NAME = {
    "AIOConfig": "aio.config",
    "AIOOptimizer": "aio.optimizer",
    "AdaInConfig": "adain.config",
    "AdaInOptimizer": "adain.optimizer",
    "Budget": "runtime.budget",
    "Comparison": "comparison.result",
    "InstructionEngineer": "aio.engineer",
    "InstructionRouter": "routing.router",
    "L2IError": "errors",
    "LocalLM": "local.lm",
    "PlainAdapter": "local.adapter",
    "Report": "report.report",
    "compare": "comparison.runner",
    "export_messages": "routing.export",
    "load": "routing.loading",
    "to_plain": "routing.loading",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
    except ModuleNotFoundError as error:
        error.add_note(f"dspy_l2i.{name} needs the dependencies of dspy-l2i, some of which dspy-l2i-serve omits.")
        raise


def __dir__() -> list[str]:
    return __all__
