// A group sorts a piece of TILE entries in local memory, with a bitonic network.
{% include "ordered/entries.cl" %}

KERNEL {
    BIND_POINTERS;
    const int row = get_group_id(0) / PIECES, piece = get_group_id(0) % PIECES, lane = get_local_id(0);
    local ENTRY tile[TILE];
    for (int i = lane; i < TILE; i += LANES) tile[i] = GET(row, piece * TILE + i);
    for (int run = 2; run <= TILE; run *= 2) {
        for (int apart = run / 2; apart > 0; apart /= 2) {
            barrier(CLK_LOCAL_MEM_FENCE);
            for (int pair = lane; pair < TILE / 2; pair += LANES) {
                const int low = 2 * pair - (pair & (apart - 1));
                const ENTRY a = tile[low], b = tile[low + apart];
                if (before(b, a) == !(low & run)) tile[low] = b, tile[low + apart] = a;
            }
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = lane; i < KEPT; i += LANES) PUT(row, piece * KEPT + i, tile[i]);
}
