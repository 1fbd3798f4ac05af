"""The errors that a user can cause."""


class EdgespecError(Exception):
    """Base of every error that a user can cause. The message names the cause."""


class UsageError(EdgespecError):
    """An argument or setting is invalid. Commands exit with status 2."""
