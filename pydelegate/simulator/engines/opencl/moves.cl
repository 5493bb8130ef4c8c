/* The tasks that write another shape than they read. A work-item writes one atom of the stream. */

static uint atom_offset(global const uint4 *constants, global const Stream *cube, uint atom)
{
    uint line = atom / cube->width, surface = line / cube->height;
    uint offset = CONSTANT(uint, cube->surfaces)[surface] + (line - surface * cube->height) * cube->line;
    return offset + (atom - line * cube->width) * cube->pixel;
}

/* The input is one row. fmax would drop a NaN. */
static float channel_maximum(global const uint4 *constants, global const Stream *cube, global const uchar *features,
                             uint pixel)
{
    float best = -INFINITY;
    for (uint atom = pixel; atom < cube->atoms; atom += cube->width) {
        global const half *values = (global const half *)(features + atom_offset(constants, cube, atom));
        for (int lane = 0; lane < ATOM_BYTES / 2; lane++) {
            float value = vload_half(lane, values);
            best = value > best || isnan(value) ? value : best;
        }
    }
    return best;
}

KERNEL(move)
{
    Tile tile = CONSTANT(Tile, first_tile)[get_group_id(0)];
    global const Move *task = CONSTANT(Move, tile.task);
    uint atom = tile.first_pixel + get_local_id(0), lanes = ATOM_BYTES / task->value_bytes, size = task->value_bytes;
    if (atom >= task->output.atoms)
        return;
    global uchar *to = outputs + atom_offset(constants, &task->output, atom);
    if (task->kind == MOVE_RESHAPE || task->kind == MOVE_SCATTER) {
        *(global uint4 *)to = *(global const uint4 *)(features + atom_offset(constants, &task->input, atom));
        return;
    }
    bool transposes = task->kind == MOVE_TRANSPOSE, extracts = task->kind == MOVE_EXTRACT;
    uint within = transposes ? atom % lanes : 0, first = transposes ? atom - within : atom * lanes;
    uint end = transposes || extracts ? task->input.atoms : task->input.width;
    for (uint lane = 0; lane < lanes; lane++) {
        bool spare = first + lane >= end;
        if (!(spare || transposes || extracts)) {
            vstore_half_rte(channel_maximum(constants, &task->input, features, first + lane), lane, (global half *)to);
            continue;
        }
        uint from = spare ? 0 : atom_offset(constants, &task->input, first + lane) + within * size;
        for (uint byte = 0; byte < size; byte++)
            to[lane * size + byte] = spare ? SPARE_BYTE : features[from + byte];
    }
}
