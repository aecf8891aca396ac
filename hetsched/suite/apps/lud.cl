// L, with its unit diagonal left out, and U replace the matrix. `at` is the step's first row.

kernel void diagonal(global float *a, int n, int at) {
    local float block[B][B + 1];
    int i = get_local_id(0);
    for (int row = 0; row < B; row++) block[row][i] = a[(at + row) * n + at + i];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int k = 0; k < B - 1; k++) {
        if (i > k) {
            block[i][k] /= block[k][k];
            for (int j = k + 1; j < B; j++) block[i][j] -= block[i][k] * block[k][j];
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    for (int row = 0; row < B; row++) a[(at + row) * n + at + i] = block[row][i];
}

// Each work-item solves one column to the right of the diagonal block, and one row below it.
kernel void perimeter(global float *a, int n, int at) {
    int own = at + B + get_global_id(0);
    float column[B], row[B];
    for (int k = 0; k < B; k++) {
        float u = a[(at + k) * n + own], l = a[own * n + at + k];
        for (int j = 0; j < k; j++) {
            u -= a[(at + k) * n + at + j] * column[j];
            l -= row[j] * a[(at + j) * n + at + k];
        }
        a[(at + k) * n + own] = column[k] = u;
        a[own * n + at + k] = row[k] = l / a[(at + k) * n + at + k];
    }
}

kernel void interior(global float *a, int n, int at) {
    local float lower[B][B], upper[B][B];
    int x = get_local_id(0), y = get_local_id(1);
    int column = at + B + get_global_id(0), row = at + B + get_global_id(1);
    lower[y][x] = a[row * n + at + x];
    upper[y][x] = a[(at + y) * n + column];
    barrier(CLK_LOCAL_MEM_FENCE);
    float sum = 0;
    for (int k = 0; k < B; k++) sum += lower[y][k] * upper[k][x];
    a[row * n + column] -= sum;
}
