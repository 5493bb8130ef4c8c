"""One interpreter's open device, and the programs loaded on it."""

from weakref import WeakKeyDictionary

from pydelegate.delegate.devices import open_device
from pydelegate.driver.base import Dispatch
from pydelegate.driver.device import Device, LoadedProgram
from pydelegate.errors import DeviceError
from pydelegate.options import Options
from pydelegate.program import Program


class LoadError(DeviceError):
    """The device is open, but has no room for a program."""


class Session:
    """Loads programs on demand, and keeps the device open for as long as one is loaded."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._device: Device | None = None
        self._loaded: dict[Program, LoadedProgram] = {}
        self.dispatches: WeakKeyDictionary[Program, Dispatch] = WeakKeyDictionary()  # as each passed the check
        self.has_said_idle = False  # that most of the model stays on the CPU
        self.mid_run = False  # stays set when an exception from outside, such as Ctrl-C, cuts a run short

    def load(self, program: Program) -> LoadedProgram:
        """Return the loaded program. It loads it only the first time, and after a fork or a run that was cut short."""
        if self._device is not None and (self.mid_run or self._device.inherited):
            self.close()  # its state is unknown, or it is the parent process's
        if program not in self._loaded:
            self._device = self._device or open_device(self._options)
            dispatch = self.dispatches.get(program, Dispatch())
            try:
                self._loaded[program] = self._device.load(program, cores=dispatch.cores, plain=dispatch.plain)
            except DeviceError as error:
                self.unload(program)
                raise LoadError(str(error)) from None
        return self._loaded[program]

    def unload(self, program: Program) -> None:
        if loaded := self._loaded.pop(program, None):
            loaded.close()
        if not self._loaded:
            self.close()

    def close(self) -> None:
        device, self._device, self._loaded, self.mid_run = self._device, None, {}, False
        if device is not None:
            device.close()
