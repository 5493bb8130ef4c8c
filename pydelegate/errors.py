"""The errors that pydelegate raises on purpose. Each message is one line that names the cause."""


class PydelegateError(Exception):
    """Base of the errors below."""


class InputError(PydelegateError, ValueError):
    """A file, option or argument that the user gave cannot be used."""


class DeviceError(PydelegateError, RuntimeError):
    """The NPU cannot be opened or used."""


class DeviceRunError(DeviceError):
    """A device that was open failed while it ran a program."""


class StreamError(PydelegateError):
    """A register stream uses a mode that is not modelled, leaves its buffers, or trips a hazard."""


class HazardError(StreamError):
    """A register stream has a setting that one of the numbered hazards reports."""
