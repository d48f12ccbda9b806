"""The exceptions of this package. Provider errors keep DSPy's classes, such as `dspy.LMAuthError`."""


class L2IError(Exception):
    """Base class of the errors below."""


class SetupError(L2IError, ValueError):
    """An argument, the data or a model can't be used as given."""


class BudgetError(SetupError):
    """The budget is too small for a result, or can't be enforced."""


class MetricError(SetupError):
    """The metric can't be called, or returned something that isn't a score."""


class ProgramError(L2IError, RuntimeError):
    """The program failed on every example that was tried."""


class ProposalError(L2IError, RuntimeError):
    """The writer produced no usable instruction."""


class RunFolderError(L2IError, OSError):
    """The run directory belongs to another run, is damaged, is in use, or can't be written."""


class LoadError(L2IError, ValueError):
    """A saved file can't be restored as it was saved."""
