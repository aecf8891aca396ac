// The naive product, for `hetsched explain` and `hetsched tune`. UNROLL is a macro to search over.
#ifndef UNROLL
#define UNROLL 1
#endif

kernel void matmul(global float *c, global const float *a, global const float *b, int n) {
    int x = get_global_id(0), y = get_global_id(1);
    float sum = 0;
    for (int k = 0; k < n; k += UNROLL)
        for (int u = 0; u < UNROLL; u++) sum += a[y * n + k + u] * b[(k + u) * n + x];
    c[y * n + x] = sum;
}
