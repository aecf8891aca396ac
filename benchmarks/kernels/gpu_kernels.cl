// Kernels with the accesses of those timed by Amaris et al. T is the edge of a square group.
#ifndef T
#define T 16
#endif
#define X ((int)get_global_id(0))
#define Y ((int)get_global_id(1))
#define ARRAYS global const float *a, global const float *b, global float *c, int n

kernel void vector_add(ARRAYS) {
    if (X < n) c[X] = a[X] + b[X];
}

kernel void dot_product(ARRAYS) {
    local float part[T * T];
    int item = get_local_id(0);
    part[item] = a[X] * b[X];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int width = get_local_size(0) / 2; width > 0; width /= 2) {
        if (item < width) part[item] += part[item + width];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (item == 0) c[get_group_id(0)] = part[0];
}

kernel void add_rows(ARRAYS) { c[Y * n + X] = a[Y * n + X] + b[Y * n + X]; }
kernel void add_columns(ARRAYS) { c[X * n + Y] = a[X * n + Y] + b[X * n + Y]; }

#define MATMUL(name, row, column)                                                \
    kernel void name(ARRAYS) {                                                   \
        float sum = 0;                                                           \
        for (int k = 0; k < n; k++) sum += a[row * n + k] * b[k * n + column];   \
        c[row * n + column] = sum;                                               \
    }
MATMUL(matmul_rows, Y, X)
MATMUL(matmul_columns, X, Y)

#define TILED(name, row, column, down, across)                                   \
    kernel void name(ARRAYS) {                                                   \
        local float left[T][T], right[T][T];                                     \
        int i = get_local_id(down), j = get_local_id(across);                    \
        float sum = 0;                                                           \
        for (int tile = 0; tile < n; tile += T) {                                \
            left[i][j] = a[row * n + tile + j];                                  \
            right[i][j] = b[(tile + i) * n + column];                            \
            barrier(CLK_LOCAL_MEM_FENCE);                                        \
            for (int k = 0; k < T; k++) sum += left[i][k] * right[k][j];         \
            barrier(CLK_LOCAL_MEM_FENCE);                                        \
        }                                                                        \
        c[row * n + column] = sum;                                               \
    }
TILED(tiled_rows, Y, X, 1, 0)
TILED(tiled_columns, X, Y, 0, 1)
