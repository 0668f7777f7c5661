"""Every error that headrace raises."""


class Error(Exception):
    """The base of all headrace errors."""


class ModelError(Error):
    """The model cannot be read, is invalid, or uses something unsupported."""


class InputError(Error, ValueError):
    """A batch does not fit the model. Only that call is affected."""


class DeviceError(Error):
    """No device is usable, or the device failed."""


class BusyError(Error):
    """More than `max_waiting` calls are waiting."""


class ClosedError(Error):
    """The engine is closed."""


class Cancelled(Exception):
    """Ends long work whose caller has left. It never reaches one."""
