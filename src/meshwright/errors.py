"""The errors that users see. Each carries the exit status of the command line."""

CHECK_FAILED = 3


class MeshwrightError(Exception):
    """An error whose message is complete without a traceback."""

    exit_status = 1
    speaks_for_the_job = False
    """The ranks have agreed that this one's error is the one to show."""
    failure: object = None
    """The launcher's account of it, once it has one."""


class RunError(MeshwrightError):
    """The run started and then failed."""


class InputError(MeshwrightError, ValueError):
    """A setting or a file is wrong. The message names the cause and what would work."""

    exit_status = 2


class ReportedElsewhere(RunError):
    """This rank failed because another did, and that one tells the user why."""


class Setback(RunError):
    """It ends the attempt, and another may get further."""


class StorageFault(Setback):
    """A storage error that often passes has outlasted its retries."""


class DataChanged(Setback):
    """A file is not as it was when the attempt opened it. The next attempt finds out whether its tokens are."""


class FolderLost(RunError):
    """The run's folder was removed, or another job has taken it. Nothing more may be written there."""
