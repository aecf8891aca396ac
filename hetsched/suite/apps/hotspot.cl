// No heat crosses the chip's edges.
kernel void conduct(global float *later, global const float *now, global const float *power, int n,
                    float conduction, float cooling, float ambient) {
    int x = get_global_id(0), y = get_global_id(1);
    float here = now[y * n + x];
    float around = now[y * n + max(x - 1, 0)] + now[y * n + min(x + 1, n - 1)]
                 + now[max(y - 1, 0) * n + x] + now[min(y + 1, n - 1) * n + x];
    later[y * n + x] = here + conduction * (around - 4 * here) + power[y * n + x]
                     + cooling * (ambient - here);
}
