"""Where the first release kept the two classes that a `Task` is built from. `metasplit.meta` exports them."""

from metasplit.meta.settings import InnerSettings, SolverSettings

__all__ = ["InnerSettings", "SolverSettings"]
