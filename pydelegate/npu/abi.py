"""The ioctls of the two kernel drivers, as a 64-bit process sees them. Pointers are held as integers."""

import ctypes
import enum
from ctypes import c_int32 as s32
from ctypes import c_int64 as s64
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64
from pathlib import PurePosixPath

from pydelegate.npu.commands import KernelDriver

PAGE_BYTES = 4096
COMPATIBLE_PATH = "/proc/device-tree/compatible"
KERNEL_RELEASE_PATH = "/proc/sys/kernel/osrelease"
VIRTUAL_BOARD = "pydelegate,virtual-board"  # how the simulator's device tree owns up to being one
RKNPU_HEAP_NODE = "/dev/rknpu"  # where builds without DRM put the vendor's driver
# Each links to the devices that its driver has taken.
DRIVER_FOLDERS = {
    KernelDriver.ROCKET: "/sys/bus/platform/drivers/rocket",
    KernelDriver.RKNPU: "/sys/bus/platform/drivers/RKNPU",
}
DEVFREQ_FILES = ("cur_freq", "max_freq", "governor")  # in DEVICE/devfreq/DEVICE, where the kernel scales the clock
# In a virtual NPU's folder: the time that its jobs have taken, and the CPU's speed if it was given times of its own.
VIRTUAL_SECONDS_FILE, VIRTUAL_CPU_SPEED_FILE = "virtual_seconds", "virtual_cpu_speed"

ROCKET_JOB_SECONDS = 0.5
ROCKET_CLOCK_HZ = 200_000_000
RKNPU_TASKS_PER_START = 4095
RKNPU_CORES = 3
# The cores that rknpu can start together, and the first of the submit's task ranges that they read in turn.
RKNPU_CORE_GROUPS = {(0, 1): 0, (0, 1, 2): 2}

Release = tuple[int, int, int]
RKNPU_STABLE_SINCE = (0, 8, 0)  # at least one earlier release lays out a submit's task ranges otherwise
RKNPU_LONG_CREATE_SINCE = (0, 9, 6)  # RknpuMemCreate, in place of RknpuOldMemCreate
RKNPU_TIGHT_SINCE = (0, 9, 7)  # earlier ones ignore MemoryFlag.TIGHT
RKNPU_UNINTERRUPTIBLE_SINCE = (0, 9, 8)  # in some earlier ones a signal ends the wait for a job
ROCKET_SAFE_CLOSE_SINCE = (7, 3)  # of Linux; before, closing a file during one of its jobs is a use-after-free

TO_KERNEL, FROM_KERNEL = 1 << 30, 1 << 31
_DRM, _FIRST_DRIVER_COMMAND = ord("d"), 0x40


def _request(direction: int, command: int, argument: type[ctypes.Structure]) -> int:
    return direction | ctypes.sizeof(argument) << 16 | _DRM << 8 | command


def argument_size(request: int) -> int:
    return request >> 16 & 0x3FFF


def heap_request(request: int) -> int:
    """Return an rknpu request as RKNPU_HEAP_NODE numbers it."""
    return request & ~0xFFFF | ord("r") << 8 | (request & 0xFF) - _FIRST_DRIVER_COMMAND


def uevent_path(node: str) -> str:
    """Return where sysfs describes the device behind a DRM node."""
    name = PurePosixPath(node).name
    return f"/sys/class/{'accel' if name.startswith('accel') else 'drm'}/{name}/device/uevent"


def release_text(release: Release) -> str:
    return ".".join(map(str, release))


class Version(ctypes.Structure):
    _fields_ = [
        ("version_major", s32),
        ("version_minor", s32),
        ("version_patchlevel", s32),
        ("name_len", u64),
        ("name", u64),
        ("date_len", u64),
        ("date", u64),
        ("desc_len", u64),
        ("desc", u64),
    ]


class GemClose(ctypes.Structure):
    _fields_ = [("handle", u32), ("pad", u32)]


class GetCap(ctypes.Structure):
    _fields_ = [("capability", u64), ("value", u64)]


class PrimeHandle(ctypes.Structure):
    _fields_ = [("handle", u32), ("flags", u32), ("fd", s32)]


class Drm(enum.IntEnum):
    VERSION = _request(TO_KERNEL | FROM_KERNEL, 0x00, Version)
    GEM_CLOSE = _request(TO_KERNEL, 0x09, GemClose)
    GET_CAP = _request(TO_KERNEL | FROM_KERNEL, 0x0C, GetCap)
    PRIME_HANDLE_TO_FD = _request(TO_KERNEL | FROM_KERNEL, 0x2D, PrimeHandle)


class RocketCreateBo(ctypes.Structure):
    _fields_ = [("size", u32), ("handle", u32), ("dma_address", u64), ("offset", u64)]


class RocketPrepBo(ctypes.Structure):
    _fields_ = [("handle", u32), ("reserved", u32), ("timeout_ns", s64)]  # an absolute CLOCK_MONOTONIC time


class RocketFiniBo(ctypes.Structure):
    _fields_ = [("handle", u32), ("reserved", u32)]


class RocketTask(ctypes.Structure):
    _fields_ = [("regcmd", u32), ("regcmd_count", u32)]


class RocketJob(ctypes.Structure):
    _fields_ = [
        ("tasks", u64),
        ("in_bo_handles", u64),
        ("out_bo_handles", u64),
        ("task_count", u32),
        ("task_struct_size", u32),
        ("in_bo_handle_count", u32),
        ("out_bo_handle_count", u32),
    ]


class RocketSubmit(ctypes.Structure):
    _fields_ = [("jobs", u64), ("job_count", u32), ("job_struct_size", u32), ("reserved", u64)]


class Rocket(enum.IntEnum):
    CREATE_BO = _request(TO_KERNEL | FROM_KERNEL, 0x40, RocketCreateBo)
    SUBMIT = _request(TO_KERNEL, 0x41, RocketSubmit)
    PREP_BO = _request(TO_KERNEL, 0x42, RocketPrepBo)
    FINI_BO = _request(TO_KERNEL, 0x43, RocketFiniBo)


class Action(enum.IntEnum):
    HARDWARE_VERSION = 0
    DRIVER_VERSION = 1
    FREQUENCY = 2
    RESET = 6
    CLEAR_TRAFFIC = 13
    BYTES_WRITTEN = 14
    IOMMU_ENABLED = 18
    TOTAL_SRAM = 22
    FREE_SRAM = 23
    IOMMU_DOMAIN = 24


class MemoryFlag(enum.IntEnum):
    NON_CONTIGUOUS = 0x1
    CACHEABLE = 0x2
    KERNEL_MAPPING = 0x8
    IOMMU = 0x10
    ZEROED = 0x20
    TIGHT = 0x400


class SyncFlag(enum.IntEnum):
    TO_DEVICE = 1
    FROM_DEVICE = 2


class JobFlag(enum.IntEnum):
    COMMAND_STREAM = 0x1
    NON_BLOCKING = 0x2
    PING_PONG = 0x4
    FENCE_IN = 0x8
    FENCE_OUT = 0x10


class Interrupt(enum.IntEnum):
    DPU = 0x300
    PPU = 0xC00
    ALL = 0x1FFFF


class RknpuAction(ctypes.Structure):
    _fields_ = [("action", u32), ("value", u32)]


class RknpuOldMemCreate(ctypes.Structure):
    _fields_ = [
        ("handle", u32),
        ("flags", u32),
        ("size", u64),
        ("obj_addr", u64),
        ("dma_addr", u64),
        ("sram_size", u64),
    ]


class RknpuMemCreate(RknpuOldMemCreate):
    _fields_ = [("iommu_domain_id", u32), ("core_mask", u32)]


class RknpuMemMap(ctypes.Structure):
    _fields_ = [("handle", u32), ("reserved", u32), ("offset", u64)]


class RknpuMemDestroy(ctypes.Structure):
    _fields_ = [("handle", u32), ("reserved", u32), ("obj_addr", u64)]


class RknpuMemSync(ctypes.Structure):
    _fields_ = [("flags", u32), ("reserved", u32), ("obj_addr", u64), ("offset", u64), ("size", u64)]


class RknpuTask(ctypes.Structure):
    _fields_ = [
        ("flags", u32),
        ("op_idx", u32),
        ("enable_mask", u32),
        ("int_mask", u32),
        ("int_clear", u32),
        ("int_status", u32),
        ("regcfg_amount", u32),  # words, without the trailer
        ("regcfg_offset", u32),
        ("regcmd_addr", u64),
    ]


class RknpuTaskRange(ctypes.Structure):
    _fields_ = [("task_start", u32), ("task_number", u32)]


class RknpuSubmit(ctypes.Structure):
    _fields_ = [
        ("flags", u32),
        ("timeout", u32),  # relative, in milliseconds
        ("task_start", u32),
        ("task_number", u32),
        ("task_counter", u32),
        ("priority", s32),
        ("task_obj_addr", u64),
        ("iommu_domain_id", u32),
        ("reserved", u32),
        ("task_base_addr", u64),
        ("hw_elapse_time", s64),
        ("core_mask", u32),
        ("fence_fd", s32),
        ("subcore_task", RknpuTaskRange * 5),
    ]


class Rknpu(enum.IntEnum):
    ACTION = _request(TO_KERNEL | FROM_KERNEL, 0x40, RknpuAction)
    SUBMIT = _request(TO_KERNEL | FROM_KERNEL, 0x41, RknpuSubmit)
    MEM_CREATE = _request(TO_KERNEL | FROM_KERNEL, 0x42, RknpuMemCreate)
    OLD_MEM_CREATE = _request(TO_KERNEL | FROM_KERNEL, 0x42, RknpuOldMemCreate)
    MEM_MAP = _request(TO_KERNEL | FROM_KERNEL, 0x43, RknpuMemMap)
    MEM_DESTROY = _request(TO_KERNEL | FROM_KERNEL, 0x44, RknpuMemDestroy)
    MEM_SYNC = _request(TO_KERNEL | FROM_KERNEL, 0x45, RknpuMemSync)
