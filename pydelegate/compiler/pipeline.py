"""The passes from a network to a Program. Data moves one way: none calls a later one, or undoes an earlier one."""

from dataclasses import replace
from typing import NamedTuple

from pydelegate.compiler import cost
from pydelegate.compiler.emit import emit
from pydelegate.compiler.emit.exchange import plan_exchange
from pydelegate.compiler.emit.link import link
from pydelegate.compiler.emit.races import check_races
from pydelegate.compiler.ir.layers import ScheduledTask
from pydelegate.compiler.ir.network import Network
from pydelegate.compiler.passes.allocate import allocate
from pydelegate.compiler.passes.heads import fold_heads
from pydelegate.compiler.passes.jobs import cut_into_jobs
from pydelegate.compiler.passes.legalise import legalise
from pydelegate.compiler.passes.lowering import Lowered, lower
from pydelegate.compiler.passes.pair_tables import pair_tables
from pydelegate.compiler.passes.reuse import keep_weights
from pydelegate.compiler.passes.schedule import schedule
from pydelegate.compiler.passes.thin import fill_thin_layers, fill_thin_pieces
from pydelegate.compiler.passes.tile import tile
from pydelegate.compiler.refusals import refusal_for
from pydelegate.compiler.rewrites.attention import fuse_attention
from pydelegate.compiler.rewrites.batch_norms import fuse_batch_norms
from pydelegate.compiler.rewrites.decompositions import cut_patches
from pydelegate.compiler.rewrites.fusion import fold_relus, fold_reshapes, fuse_additions, fuse_gates, fuse_silu
from pydelegate.compiler.rewrites.images import choose_image_forms
from pydelegate.compiler.rewrites.live_rows import drop_dead_rows
from pydelegate.compiler.rewrites.pads import fold_pads
from pydelegate.compiler.rewrites.saturation import saturate_int16
from pydelegate.compiler.rewrites.tables import choose_tables
from pydelegate.compiler.rewrites.zeros import drop_zero_additions
from pydelegate.compiler.settings import Settings
from pydelegate.compiler.target import Target
from pydelegate.program import Program

_REWRITES = (
    fuse_attention,
    cut_patches,
    fuse_silu,
    saturate_int16,
    drop_zero_additions,
    fold_pads,
    fold_relus,
    fuse_batch_norms,
    fold_reshapes,
    fuse_additions,
    choose_tables,
    fuse_gates,
)


class Prepared(NamedTuple):
    """A network after the passes that do not depend on the number of cores."""

    rewritten: Network  # as it was lowered
    lowered: Lowered
    layers: list[ScheduledTask]


def compile_network(network: Network, settings: Settings) -> Program:
    """Run all the passes. Raises NodesError or PartitionError."""
    return finish(prepare(network, settings.target, settings.fp16), settings.target, settings.cores)


def prepare(network: Network, target: Target, fp16: bool) -> Prepared:
    """Rewrite the network, and lower it to layers that the chip can run once they are tiled."""
    for rewrite in _REWRITES:
        network = rewrite(network, target)
    network, edges = fold_heads(network, target, fp16)
    edges = replace(edges, core=drop_dead_rows(edges.core))
    lowered = lower(edges, choose_image_forms(edges.core, target), target)
    layers = legalise(pair_tables(lowered.layers, target), target)
    return Prepared(network, lowered, fill_thin_layers(layers, target))


def finish(prepared: Prepared, target: Target, cores: int) -> Program:
    """Make the program for so many cores. It uses one if more would not gain, or if their program does not compile."""
    failure, in_files = "", None
    try:
        if shared := schedule(prepared.layers, cores, target):
            program = _assemble(shared, prepared.lowered, target)
            check_races(program)  # in one memory, since in files a race would be a silent read of stale bytes
            if target.kernel.shares_buffers:
                return program
            in_files = _assemble(shared, prepared.lowered, target, in_files=True)
    except Exception as error:  # whatever it is, one core is better than the CPU
        failure = refusal_for(error).value
    alone = replace(_assemble(prepared.layers, prepared.lowered, target), sharing_failure=failure)
    return in_files if in_files and cost.repays_its_copies(in_files, alone, target) else alone


def _assemble(layers: list[ScheduledTask], lowered: Lowered, target: Target, in_files: bool = False) -> Program:
    tasks = tile(fill_thin_pieces(layers, target), target)
    tasks, memory = allocate(tasks, lowered.boundary, target, in_files)
    jobs = [keep_weights(job, target) for job in cut_into_jobs(tasks, target)]
    program = link(emit(jobs, memory, target), lowered, memory, target)
    return replace(program, exchange=plan_exchange(program, memory)) if in_files else program
