// A group fills one tile of an antidiagonal of tiles, itself by antidiagonals.
kernel void align(global int *rows, global int *columns, global const int *first,
                  global const int *second, global const int *scores, int n, int diagonal, int top) {
    local int cell[T + 1][T + 2];
    int i = get_local_id(0), down = top + get_group_id(0), across = diagonal - down;
    cell[0][i + 1] = rows[down * (n + 1) + across * T + i + 1];
    cell[i + 1][0] = columns[across * (n + 1) + down * T + i + 1];
    if (i == 0) cell[0][0] = rows[down * (n + 1) + across * T];
    global const int *own = scores + first[down * T + i] * LETTERS;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int step = 0; step < 2 * T - 1; step++) {
        int j = step - i;
        if (j >= 0 && j < T) {
            int gap = max(cell[i][j + 1], cell[i + 1][j]) - GAP;
            cell[i + 1][j + 1] = max(cell[i][j] + own[second[across * T + j]], gap);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    rows[(down + 1) * (n + 1) + across * T + i + 1] = cell[T][i + 1];
    columns[(across + 1) * (n + 1) + down * T + i + 1] = cell[i + 1][T];
}
