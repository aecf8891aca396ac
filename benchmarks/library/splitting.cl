// Beside some of mixed.cl's: two kernels whose work is uneven.

// The hint keeps Intel's compiler from vectorising it, so that the two devices are alike.
kernel __attribute__((vec_type_hint(float4))) void mandelbrot(global int *rounds, int n) {
    float cx = 3.0f * get_global_id(0) / n - 2, cy = 2.4f * get_global_id(1) / n - 0.9f, x = 0, y = 0;
    int i = 0;
    for (; i < 200 && x * x + y * y < 4; i++) {
        float t = x * x - y * y + cx;
        y = 2 * x * y + cy;
        x = t;
    }
    rounds[get_global_id(1) * n + get_global_id(0)] = i;
}

kernel void triangle(global float *y, global const float *a, int n) {
    int row = get_global_id(0);
    float sum = 0;
    for (int k = 0; k <= row; k++) sum += a[(size_t)row * n + k] * a[k];
    y[row] = sum;
}
