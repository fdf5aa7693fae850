"""The one exception that means "fix your input"."""


class MetasplitError(Exception):
    """A fault in settings, data or environment. The message names the cause and the remedy."""
