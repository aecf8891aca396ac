// Kernels for `hetsched calibrate`. Each leans on one or two of the model's costs.
#define PROBE(name) kernel void name(global float *out, global const float *in, global const int *at, int n)
#define I ((int)get_global_id(0))
#define J ((int)get_global_id(1))
#define FOUR(s) s s s s

PROBE(copy) { out[I] = in[I]; }
PROBE(triad) { out[I] = in[I] + 2 * as_float(at[I] | 0x3f000000); }
PROBE(neighbours) {
    if (I > 2 && I < n - 3) out[I] = in[I - 3] + in[I - 2] + in[I - 1] + in[I] + in[I + 1] + in[I + 2];
}
PROBE(arithmetic) {
    float a = in[I], b = a + 1, c = a + 2, d = a + 3;
    FOUR(FOUR(a = a * 0.5f + b; b = b * 0.25f + 1; c = c * 0.5f + d; d = d * 0.25f + 2;))
    out[I] = a + c;
}
PROBE(integers) {
    uint a = at[I], b = a + 1;
    FOUR(FOUR(a = (a << 3) ^ b; b += a >> 5;))
    out[I] = a + b;
}
PROBE(chain) {
    float a = in[I];
    for (int k = 0; k < n; k++) a = a * a * 0.25f + 0.5f;
    out[I] = a;
}
PROBE(accumulators) {
    float a = in[I], b = a + 1, c = a + 2, d = a + 3, e = a + 4, f = a + 5;
    for (int k = 0; k < n; k++) {
        a = a * 0.5f + 1; b = b * 0.5f + 2; c = c * 0.5f + 3;
        d = d * 0.5f + 4; e = e * 0.5f + 5; f = f * 0.5f + 6;
    }
    out[I] = a + b + c + d + e + f;
}
PROBE(bits) {
    uint a = at[I], b = 1;
    for (int k = 0; k < n; k++) { a ^= a << 7; a ^= a >> 9; b += a & k; }
    out[I] = b;
}
PROBE(uneven) {
    float a = in[I];
    for (int k = I % 16 ? 0 : n; k > 0; k--) a = a * a * 0.25f + 0.5f;
    out[I] = a;
}
PROBE(branches) {
    int r = at[I];
    if (r & 1) out[I] = 1;
    else if (r & 2) out[I] = in[I];
}
PROBE(divisions) {
    float a = in[I] + 1;
    out[I] = 1 / a + 2 / (a + 1) + 3 / (a + 2) + at[I] / (n + 3);
}
PROBE(roots) {
    float a = in[I];
    out[I] = sqrt(a) + rsqrt(a + 1) + sqrt(a + 2) + rsqrt(a + 3);
}
PROBE(loop_roots) {
    float a = in[I], sum = 0;
    for (int k = 0; k < n; k++) sum += sqrt(a + k);
    out[I] = sum;
}
PROBE(waves) { out[I] = sin(in[I]) + exp(in[I]); }
PROBE(powers) { out[I] = pow(in[I] + 1, 1.3f) + log(in[I] + 1); }
PROBE(window) {
    float sum = 0;
    for (int k = 0; k < n; k++) sum += in[I + k] * in[k];
    out[I] = sum;
}
PROBE(taps) {
    float sum = 0;
    for (int k = -3; k <= 3; k++) sum += in[min(abs(I + k), (uint)n)] * k;
    out[I] = sum;
}
PROBE(rows) {
    float sum = 0;
    for (int k = 0; k < n; k++) sum += in[I * n + k];
    out[I] = sum;
}
PROBE(columns) {
    float sum = 0;
    for (int k = 0; k < n; k++) sum += in[k * (int)get_global_size(0) + I];
    out[I] = sum;
}
PROBE(strided) { out[I] = in[I * n]; }
PROBE(gather) { out[I] = in[at[I] & (n - 1)]; }
PROBE(turned) { out[J * n + I] = in[I * n + J] + 1; }
PROBE(tally) { atomic_add((global int *)out + (at[I] & (n - 1)), 2); }
PROBE(rotate_group) {
    local float ring[256];
    float a = in[I];
    for (int k = 1; k <= n; k++) {
        ring[get_local_id(0)] = a;
        barrier(CLK_LOCAL_MEM_FENCE);
        a += 0.5f * ring[(get_local_id(0) + k) & (get_local_size(0) - 1)];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    out[I] = a;
}
PROBE(shared_table) {
    local float table[256];
    float sum = 0;
    table[get_local_id(0)] = in[I];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int k = 0; k < n; k++) sum += table[(k * 5) & 63];
    out[I] = sum;
}
