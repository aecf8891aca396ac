// A depth of -1 is unvisited. `grew` becomes the last level that found a node.
kernel void search(global uchar *found, global int *depth, global int *grew, global const uchar *frontier,
                   global const int *starts, global const int *parents, int level) {
    int node = get_global_id(0);
    bool reached = false;
    if (depth[node] < 0)
        for (int edge = starts[node]; edge < starts[node + 1] && !reached; edge++)
            reached = frontier[parents[edge]];
    found[node] = reached;
    if (reached) {
        depth[node] = level;
        atomic_max(grew, level);
    }
}
