"""Decodes which types a task that ends in the DPU reads, works in and writes."""

from pydelegate.npu.commands import Enable
from pydelegate.npu.core_state import TaskRegisters
from pydelegate.npu.description import Types
from pydelegate.npu.elements import BFLOAT16, BY_PRECISION, FLOAT16, FLOAT32, INT4, INT8, INT16, INT32, TFLOAT32
from pydelegate.npu.registers import CNA, CORE, DPU, DPU_RDMA

# The combinations that a known stream or a board test uses.
_AFTER_CONVOLUTION = {
    Types(INT4, INT4, INT16),
    *(Types(INT8, INT8, output) for output in (INT8, INT32, FLOAT16, FLOAT32)),
    *(Types(INT16, INT16, output) for output in (INT16, INT32)),
    *(Types(FLOAT16, FLOAT16, output) for output in (FLOAT16, FLOAT32)),
    *(Types(BFLOAT16, BFLOAT16, output) for output in (BFLOAT16, FLOAT32)),
    Types(TFLOAT32, FLOAT32, FLOAT32),
}
_ALONE = {
    Types(INT8, INT8, INT8),
    Types(INT8, INT8, FLOAT16),
    Types(INT16, INT16, INT16),
    Types(FLOAT16, FLOAT16, INT8),
    Types(FLOAT16, FLOAT16, FLOAT32),
    Types(FLOAT32, FLOAT32, FLOAT16),
    *(
        Types(source, working, output)
        for source in (FLOAT16, BFLOAT16)
        for working in (FLOAT16, BFLOAT16)
        for output in (FLOAT16, BFLOAT16)
    ),
}


def unpools(task: TaskRegisters) -> bool:
    return task.enable == Enable.DPU_ALONE and bool(task[DPU_RDMA.SRC_DMA_CFG].unpooling_en)


def decode_types(task: TaskRegisters) -> Types:
    data = task[DPU.DATA_FORMAT]
    working, output = BY_PRECISION[data.proc_precision], BY_PRECISION[data.out_precision]
    if task.has(Enable.CNA):
        mode = task[CNA.CONV_CON1]
        types, known = Types(BY_PRECISION[mode.in_precision], working, output), _AFTER_CONVOLUTION
        task.require(mode.proc_precision == mode.in_precision, CNA.CONV_CON1, "the two precisions differ")
        task.require(task[CORE.MISC_CFG].proc_precision == mode.in_precision, CORE.MISC_CFG, "CNA's precision differs")
        task.require(data.in_precision == data.proc_precision, DPU.DATA_FORMAT, "IN_ and PROC_PRECISION differ")
    else:
        # DPU_RDMA says what the source holds. The vendor leaves the DPU's own field for it stale.
        fetch = task[DPU_RDMA.FEATURE_MODE_CFG]
        source = BY_PRECISION[fetch.in_precision]
        if unpools(task):
            # An atom is declared as eight 16-bit channels, yet its bytes pass unchanged.
            task.require(source is INT16, DPU_RDMA.FEATURE_MODE_CFG, "unpooling is modelled only on int16")
            task.require(output is working, DPU.DATA_FORMAT, "unpooling into another type is not modelled")
            source = working
        task.require(fetch.proc_precision == source.precision, DPU_RDMA.FEATURE_MODE_CFG, "the precisions differ")
        types, known = Types(source, working, output), _ALONE
    if types not in known:
        task.refuse(
            DPU.DATA_FORMAT, f"reading {types.input}, working in {working} and writing {output} is not modelled"
        )
    return types
