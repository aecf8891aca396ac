"""Every error and warning that hetsched raises on purpose."""


class HetschedError(Exception):
    """Base of all deliberate errors."""


class UsageError(HetschedError, ValueError):
    """An option, a selector or the moment of a call is wrong."""


class ArgumentError(HetschedError, TypeError, ValueError):
    """A launch's arguments or sizes do not fit the kernel."""


class UnknownKernelError(HetschedError, AttributeError):
    """The program has no kernel of that name."""


class BuildError(HetschedError):
    """The source does not compile. The message holds the compiler's log."""


class AnalysisError(HetschedError):
    """A launch cannot be counted within the limits."""


class VariantError(HetschedError):
    """A kernel cannot be given another form, or cannot be tuned."""


class DeviceError(HetschedError):
    """No device exists, or none can run the job."""


class DriverError(DeviceError):
    """An OpenCL call failed on `device`.

    `job_specific` is true when the call was refused for its arguments, which says
    nothing about the health of the device.
    """

    def __init__(self, message: str, device: str = "", job_specific: bool = False) -> None:
        super().__init__(message)
        self.device = device
        self.job_specific = job_specific


class DependencyError(HetschedError):
    """The data that a job needs was to be written by a job that failed or was cancelled."""


class VerificationError(HetschedError):
    """Two devices gave different results for one launch."""


class HistoryError(HetschedError):
    """The history cannot be read or written."""


class DaemonError(HetschedError):
    """The daemon cannot be started, reached or understood."""


class CommandError(HetschedError):
    """A program cannot be run. `status` is what a shell would exit with."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class FormatError(HetschedError, ValueError):
    """A file's contents cannot be understood."""


class HetschedWarning(UserWarning):
    """Something is wrong, but the work goes on."""
