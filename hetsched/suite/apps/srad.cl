kernel void brighten(global float *image) { image[get_global_id(0)] = exp(image[get_global_id(0)]); }
kernel void darken(global float *image) { image[get_global_id(0)] = log(image[get_global_id(0)]); }

// Each column's sum, and below those its sum of squares.
kernel void moments(global float *sums, global const float *image, int n) {
    int x = get_global_id(0);
    float sum = 0, squares = 0;
    for (int y = 0; y < n; y++) {
        sum += image[y * n + x];
        squares += image[y * n + x] * image[y * n + x];
    }
    sums[x] = sum;
    sums[n + x] = squares;
}

// The steps to the neighbours above, to the left, below and to the right.
float4 steps_at(global const float *image, int x, int y, int n) {
    return (float4)(image[max(y - 1, 0) * n + x], image[y * n + max(x - 1, 0)],
                    image[min(y + 1, n - 1) * n + x], image[y * n + min(x + 1, n - 1)])
         - image[y * n + x];
}

kernel void coefficient(global float *flow, global const float *image, int n, float speckle) {
    int x = get_global_id(0), y = get_global_id(1);
    float4 d = steps_at(image, x, y, n) / image[y * n + x];
    float curve = d.x + d.y + d.z + d.w, scale = 1 + curve / 4;
    float nearby = (dot(d, d) / 2 - curve * curve / 16) / (scale * scale);
    flow[y * n + x] = clamp(1 / (1 + (nearby - speckle) / (speckle * (1 + speckle))), 0.0f, 1.0f);
}

kernel void diffuse(global float *later, global const float *image, global const float *flow, int n, float rate) {
    int x = get_global_id(0), y = get_global_id(1);
    float here = flow[y * n + x];
    float4 through = (float4)(here, here, flow[min(y + 1, n - 1) * n + x], flow[y * n + min(x + 1, n - 1)]);
    later[y * n + x] = image[y * n + x] + rate * dot(through, steps_at(image, x, y, n));
}
