"""Decodes the tasks in which the DPU does no arithmetic, and writes another shape than it reads."""

from pydelegate.npu.alignment import ceil_div
from pydelegate.npu.core_state import TaskRegisters
from pydelegate.npu.decode.destination import Destination, writes_rows_as_columns
from pydelegate.npu.description import ChannelMaxTask, Cube, Move, MoveTask, Types
from pydelegate.npu.elements import ATOM_BYTES, FLOAT16, INT8, INT16
from pydelegate.npu.modes import CHANNEL_MAX, CHANNEL_MAX_PIXELS, TRANSPOSE_GROUP, Extract
from pydelegate.npu.registers import DPU, DPU_RDMA

_RAW = Types.of(INT16)


def find_move(task: TaskRegisters, features: Cube, to: Destination) -> Move | None:
    """Tell which move the task is. Returns None if it writes each pixel to its place in the source's shape."""
    mode = task[DPU.FEATURE_MODE_CFG]
    if mode.nonalign:
        return Move.EXTRACT
    if task[DPU.BS_OW_CFG].tp_org_en:
        return Move.TRANSPOSE
    if mode.tp_en:
        return Move.SCATTER
    in_shape = (to.rows, to.columns) == (features.height, features.width)
    if to.group > 1 or in_shape or writes_rows_as_columns(task, to, features.width, len(features.surfaces)):
        return None
    return Move.RESHAPE


def decode_move(task: TaskRegisters, move: Move, types: Types, features: Cube, to: Destination) -> MoveTask:
    """Describe a move. Its counts enter no address, but must follow the formulas that every known stream does."""
    unchanged = types == (Types.of(types.working) if move == Move.RESHAPE else _RAW)
    task.require(unchanged, DPU.DATA_FORMAT, f"a {move.value} is not modelled in these types")
    channel = len(features.surfaces) * types.output.lanes - 1
    task.require_fields(DPU.DATA_CUBE_CHANNEL, channel=channel, orig_channel=channel)
    task.require_fields(DPU.WDMA_SIZE_0, channel_wdma=channel)
    task.require_fields(DPU.BS_OW_CFG, size_e_1=to.group - 1, size_e_2=to.group - 1, tp_org_en=move == Move.TRANSPOSE)
    task.require_fields(DPU.FEATURE_MODE_CFG, tp_en=move == Move.SCATTER)
    size = task[DPU.DATA_CUBE_HEIGHT].height + 1, task[DPU.DATA_CUBE_WIDTH].width + 1
    known = size in ((features.height, features.width), (to.rows, to.columns))
    task.require(known, DPU.DATA_CUBE_WIDTH, "the DPU's cube is neither what is read nor a written block")
    if move == Move.EXTRACT:
        return _extract(task, features, to)

    blocks, rest = divmod(features.atoms, to.group * to.rows * to.columns)
    task.require(not rest, DPU.WDMA_SIZE_1, f"the {features.atoms} atoms do not fill whole blocks of this size")
    task.require(move != Move.SCATTER or blocks == 1, DPU.WDMA_SIZE_1, "scattering several blocks is not modelled")
    task.require_fields(DPU.WDMA_SIZE_0, size_c_wdma=blocks - 1)
    task.require_fields(DPU.FEATURE_MODE_CFG, rgp_type=0, surf_len=features.atoms if move == Move.TRANSPOSE else 0)
    element = types.output
    if move == Move.TRANSPOSE:
        element = INT16 if task[DPU.WDMA_SIZE_0].tp_precision else INT8
        task.require_fields(DPU.BS_OW_CFG, size_e_0=TRANSPOSE_GROUP - 1)
        task.require(
            features.atoms % element.lanes == 0, DPU.FEATURE_MODE_CFG, f"a transpose takes {element.lanes} atoms"
        )
    else:
        task.require_fields(DPU.WDMA_SIZE_0, tp_precision=move == Move.SCATTER)
    return MoveTask(move, element, features, to.in_stream_order(blocks))


def decode_channel_max(task: TaskRegisters, types: Types, features: Cube, to: Destination) -> ChannelMaxTask:
    task.require_fields(DPU.DATA_CUBE_HEIGHT, minmax_ctl=CHANNEL_MAX)
    task.require(types == Types.of(FLOAT16), DPU.DATA_FORMAT, "the maximum over channels is modelled only in float16")
    task.require_fields(DPU_RDMA.DATA_CUBE_HEIGHT, height=0)
    narrow = features.width <= CHANNEL_MAX_PIXELS
    task.require(narrow, DPU_RDMA.DATA_CUBE_WIDTH, f"a maximum of over {CHANNEL_MAX_PIXELS} pixels is not modelled")
    task.require_fields(DPU.DATA_CUBE_CHANNEL, channel=len(features.surfaces) * FLOAT16.lanes - 1)
    task.require_fields(DPU.FEATURE_MODE_CFG, nonalign=1, rgp_type=0, tp_en=0)
    task.require_fields(DPU.BS_OW_CFG, tp_org_en=0)
    return ChannelMaxTask(features, _dense_row(task, to, features.width * FLOAT16.bytes))


def _extract(task: TaskRegisters, features: Cube, to: Destination) -> MoveTask:
    kind = task[DPU.FEATURE_MODE_CFG].rgp_type
    task.require(kind in tuple(Extract), DPU.FEATURE_MODE_CFG, "this RGP_TYPE is not modelled")
    element = INT8 if kind == Extract.BITS_8 else INT16
    return MoveTask(Move.EXTRACT, element, features, _dense_row(task, to, features.atoms * element.bytes))


def _dense_row(task: TaskRegisters, to: Destination, size: int) -> Cube:
    atoms = ceil_div(size, ATOM_BYTES)
    task.require_fields(DPU.FEATURE_MODE_CFG, surf_len=atoms)
    task.require_fields(DPU.WDMA_SIZE_0, size_c_wdma=0, tp_precision=0)
    task.require_fields(DPU.BS_OW_CFG, size_e_0=0)
    task.require_fields(DPU.DST_SURF_STRIDE, dst_surf_stride=0)
    task.require_fields(DPU.SURFACE_ADD, surf_add=0)
    return Cube((to.address,), 1, atoms, atoms * ATOM_BYTES)
