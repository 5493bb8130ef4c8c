"""Every ioctl number, struct size and offset, against the kernel's header where there is one, and as documented."""

import ctypes
import subprocess
from pathlib import Path

import pytest

from pydelegate.npu import abi
from tests.support.shared import ROOT

# Linux 6.18 and later have the header. `make interop` unpacks Debian's into the second folder.
INCLUDE_FOLDERS = [Path("/usr/include"), ROOT / "build/interop/headers/root/usr/include"]

ROCKET_STRUCTS = {
    "drm_version": (abi.Version, 64, "version_major@0 version_minor@4 version_patchlevel@8 name_len@16 name@24 "
                    "date_len@32 date@40 desc_len@48 desc@56"),
    "drm_gem_close": (abi.GemClose, 8, "handle@0 pad@4"),
    "drm_get_cap": (abi.GetCap, 16, "capability@0 value@8"),
    "drm_prime_handle": (abi.PrimeHandle, 12, "handle@0 flags@4 fd@8"),
    "drm_rocket_create_bo": (abi.RocketCreateBo, 24, "size@0 handle@4 dma_address@8 offset@16"),
    "drm_rocket_submit": (abi.RocketSubmit, 24, "jobs@0 job_count@8 job_struct_size@12 reserved@16"),
    "drm_rocket_prep_bo": (abi.RocketPrepBo, 16, "handle@0 reserved@4 timeout_ns@8"),
    "drm_rocket_fini_bo": (abi.RocketFiniBo, 8, "handle@0 reserved@4"),
    "drm_rocket_task": (abi.RocketTask, 8, "regcmd@0 regcmd_count@4"),
    "drm_rocket_job": (abi.RocketJob, 40, "tasks@0 in_bo_handles@8 out_bo_handles@16 task_count@24 "
                       "task_struct_size@28 in_bo_handle_count@32 out_bo_handle_count@36"),
}  # fmt: skip
_OLD_CREATE = "handle@0 flags@4 size@8 obj_addr@16 dma_addr@24 sram_size@32"
RKNPU_STRUCTS = [
    (abi.RknpuAction, 8, "action@0 value@4"),
    (abi.RknpuOldMemCreate, 40, _OLD_CREATE),
    (abi.RknpuMemCreate, 48, f"{_OLD_CREATE} iommu_domain_id@40 core_mask@44"),
    (abi.RknpuMemMap, 16, "handle@0 reserved@4 offset@8"),
    (abi.RknpuMemDestroy, 16, "handle@0 reserved@4 obj_addr@8"),
    (abi.RknpuMemSync, 32, "flags@0 reserved@4 obj_addr@8 offset@16 size@24"),
    (abi.RknpuTask, 40, "flags@0 op_idx@4 enable_mask@8 int_mask@12 int_clear@16 int_status@20 regcfg_amount@24 "
     "regcfg_offset@28 regcmd_addr@32"),
    (abi.RknpuTaskRange, 8, "task_start@0 task_number@4"),
    (abi.RknpuSubmit, 104, "flags@0 timeout@4 task_start@8 task_number@12 task_counter@16 priority@20 "
     "task_obj_addr@24 iommu_domain_id@32 reserved@36 task_base_addr@40 hw_elapse_time@48 core_mask@56 fence_fd@60 "
     "subcore_task@64"),
]  # fmt: skip
NUMBERS = {
    abi.Drm: {"VERSION": 0xC0406400, "GEM_CLOSE": 0x40086409, "GET_CAP": 0xC010640C, "PRIME_HANDLE_TO_FD": 0xC00C642D},
    abi.Rocket: {"CREATE_BO": 0xC0186440, "SUBMIT": 0x40186441, "PREP_BO": 0x40106442, "FINI_BO": 0x40086443},
    abi.Rknpu: {"ACTION": 0xC0086440, "SUBMIT": 0xC0686441, "MEM_CREATE": 0xC0306442, "OLD_MEM_CREATE": 0xC0286442,
                "MEM_MAP": 0xC0106443, "MEM_DESTROY": 0xC0106444, "MEM_SYNC": 0xC0206445},
    abi.Action: {"HARDWARE_VERSION": 0, "DRIVER_VERSION": 1, "FREQUENCY": 2, "RESET": 6, "IOMMU_ENABLED": 18,
                 "CLEAR_TRAFFIC": 13, "BYTES_WRITTEN": 14, "TOTAL_SRAM": 22, "FREE_SRAM": 23, "IOMMU_DOMAIN": 24},
    abi.MemoryFlag: {"NON_CONTIGUOUS": 1, "CACHEABLE": 2, "KERNEL_MAPPING": 8, "IOMMU": 0x10, "ZEROED": 0x20,
                     "TIGHT": 0x400},
    abi.SyncFlag: {"TO_DEVICE": 1, "FROM_DEVICE": 2},
    abi.JobFlag: {"COMMAND_STREAM": 1, "NON_BLOCKING": 2, "PING_PONG": 4, "FENCE_IN": 8, "FENCE_OUT": 0x10},
    abi.Interrupt: {"DPU": 0x300, "PPU": 0xC00, "ALL": 0x1FFFF},
}  # fmt: skip


def fields(struct):
    names = [field[0] for base in reversed(struct.__mro__) for field in vars(base).get("_fields_", ())]
    return {name: getattr(struct, name) for name in names}


@pytest.mark.parametrize(("struct", "size", "layout"), [*ROCKET_STRUCTS.values(), *RKNPU_STRUCTS])
def test_structs_are_as_documented(struct, size, layout):
    assert ctypes.sizeof(struct) == size
    assert " ".join(f"{name}@{field.offset}" for name, field in fields(struct).items()) == layout


def test_no_struct_goes_unchecked():
    defined = {value for value in vars(abi).values() if isinstance(value, type) and issubclass(value, ctypes.Structure)}
    assert defined == {struct for struct, _, _ in [*ROCKET_STRUCTS.values(), *RKNPU_STRUCTS]}


@pytest.mark.parametrize("kind", NUMBERS)
def test_numbers_are_as_documented(kind):
    assert {member.name: member.value for member in kind} == NUMBERS[kind]


def test_the_build_without_drm_renumbers_only_the_low_half():
    assert [abi.heap_request(request) for request in (abi.Rknpu.ACTION, abi.Rknpu.MEM_SYNC)] == [0xC0087200, 0xC0207205]


def compile_against_header(folder):
    claims = [f"DRM_IOCTL_{request.name} == {request.value}u" for request in abi.Drm]
    claims += [f"DRM_IOCTL_ROCKET_{request.name} == {request.value}u" for request in abi.Rocket]
    for name, (struct, _, _) in ROCKET_STRUCTS.items():
        claims.append(f"sizeof(struct {name}) == {ctypes.sizeof(struct)}")
        for member, field in fields(struct).items():
            claims.append(f"offsetof(struct {name}, {member}) == {field.offset}")
            claims.append(f"sizeof(((struct {name} *)0)->{member}) == {field.size}")
    source = "#include <stddef.h>\n#include <drm/rocket_accel.h>\n"
    source += "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    return subprocess.run(
        ["cc", "-fsyntax-only", f"-I{folder}", "-xc", "-"], input=source, capture_output=True, text=True
    )


# Without a header there is nothing to skip: the documented numbers above stand in for it.
if _FOLDERS := [folder for folder in INCLUDE_FOLDERS if (folder / "drm/rocket_accel.h").exists()]:

    @pytest.mark.parametrize("folder", _FOLDERS, ids=str)
    def test_rocket_matches_the_kernels_own_header(folder):
        done = compile_against_header(folder)
        assert done.returncode == 0, done.stderr
