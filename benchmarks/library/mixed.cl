// Ten kernels that stress different things, so that devices rank differently on them.

kernel void matmul(global float *c, global const float *a, global const float *b, int n) {
    int x = get_global_id(0), y = get_global_id(1);
    float sum = 0;
    for (int k = 0; k < n; k++) sum += a[y * n + k] * b[k * n + x];
    c[y * n + x] = sum;
}

kernel void option_price(global float *price, global const float *spot, float strike) {
    int i = get_global_id(0);
    float volatility = 0.3f, rate = 0.02f;
    float d = (log(spot[i] / strike) + rate + 0.5f * volatility * volatility) / volatility;
    float gain = 0.5f * (1 + erf(d * M_SQRT1_2_F));
    float paid = 0.5f * (1 + erf((d - volatility) * M_SQRT1_2_F));
    price[i] = spot[i] * gain - strike * exp(-rate) * paid;
}

kernel void group_sums(global float *sums, global const float *x) {
    local float part[64];
    int item = get_local_id(0);
    part[item] = x[get_global_id(0)];
    for (int half_width = 32; half_width; half_width /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (item < half_width) part[item] += part[item + half_width];
    }
    if (!item) sums[get_group_id(0)] = part[0];
}

kernel void blur(global float *out, global const float *in, int n) {
    int x = get_global_id(0), y = get_global_id(1);
    float sum = 0;
    for (int dy = -1; dy <= 1; dy++)
        for (int dx = -1; dx <= 1; dx++)
            sum += in[clamp(y + dy, 0, n - 1) * n + clamp(x + dx, 0, n - 1)];
    out[y * n + x] = sum / 9;
}

kernel void transpose(global float *out, global const float *in, int n) {
    int x = get_global_id(0), y = get_global_id(1);
    out[x * n + y] = in[y * n + x];
}

kernel void sparse_product(global float *y, global const float *values,
                           global const int *columns, global const float *x, int per_row) {
    int row = get_global_id(0);
    float sum = 0;
    for (int k = row * per_row; k < (row + 1) * per_row; k++) sum += values[k] * x[columns[k]];
    y[row] = sum;
}

kernel void histogram(global int *counts, global const int *values) {
    atomic_inc(&counts[values[get_global_id(0)]]);
}

uint scramble(uint h, int rounds) {
    for (int r = 0; r < rounds; r++) h = (h ^ (h >> 15)) * 2246822519u + 1;
    return h;
}

kernel void hash(global uint *out, int rounds) {
    out[get_global_id(0)] = scramble(get_global_id(0), rounds);
}

// One work-item in 64 takes the long loop, which wastes the other lanes of a vector.
kernel void rare_loop(global uint *out, int rounds) {
    uint i = get_global_id(0);
    out[i] = i % 64 ? i : scramble(i, rounds);
}

kernel void gravity(global float *potential, global const float4 *bodies, int n) {
    float4 self = bodies[get_global_id(0)];
    float sum = 0;
    for (int j = 0; j < n; j++) {
        float4 d = bodies[j] - self;
        sum += bodies[j].w * rsqrt(d.x * d.x + d.y * d.y + d.z * d.z + 0.01f);
    }
    potential[get_global_id(0)] = sum;
}
