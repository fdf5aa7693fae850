"""The one exception that means "fix your input"."""

import threading

command_failed = threading.Event()
"""Set when a command ends with an error. Python does not tell its exit handlers the status."""


class MetasplitError(Exception):
    """A fault in settings, data or environment. The message names the cause and the remedy."""
