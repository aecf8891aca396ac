#define WALL (1 << 30)

// A group's outer HEIGHT cells on each side go stale one by one, and are not stored.
kernel void descend(global int *later, global const int *best, global const uchar *grid, int n, int row) {
    local int line[GROUP];
    int item = get_local_id(0), x = get_group_id(0) * (GROUP - 2 * HEIGHT) + item - HEIGHT;
    bool inside = x >= 0 && x < n;
    int own = inside ? best[x] : WALL;
    for (int step = 0; step < HEIGHT; step++) {
        line[item] = own;
        barrier(CLK_LOCAL_MEM_FENCE);
        int beside = min(line[max(item - 1, 0)], line[min(item + 1, GROUP - 1)]);
        if (inside) own = min(own, beside) + grid[(row + step) * n + x];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (inside && item >= HEIGHT && item < GROUP - HEIGHT) later[x] = own;
}
