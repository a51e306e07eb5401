"""The errors that users see. Each carries the exit status of the command line."""

CHECK_FAILED = 3


class MeshwrightError(Exception):
    """An error whose message is complete without a traceback."""

    exit_status = 1
    speaks_for_the_job = False
    """The ranks have agreed that this one's error is the one to show."""


class RunError(MeshwrightError):
    """The run started and then failed."""


class InputError(MeshwrightError, ValueError):
    """A setting or a file is wrong. The message names the cause and what would work."""

    exit_status = 2


class ReportedElsewhere(RunError):
    """This rank failed because another did, and that one tells the user why."""
