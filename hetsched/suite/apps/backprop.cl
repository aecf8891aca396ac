// Each group sums a square block of inputs times weights, down its columns.
kernel void forward(global float *sums, global const float *data, global const float *weights, int start) {
    local float part[HIDDEN][HIDDEN];
    int unit = get_local_id(0), row = get_local_id(1), input = get_global_id(1);
    part[row][unit] = data[start + input] * weights[input * HIDDEN + unit];
    for (int height = HIDDEN / 2; height > 0; height /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (row < height) part[row][unit] += part[row + height][unit];
    }
    if (row == 0) sums[get_group_id(1) * HIDDEN + unit] = part[0][unit];
}

kernel void adjust(global float *weights, global float *change, global const float *data,
                   global const float *blame, int start, float rate, float momentum) {
    int unit = get_global_id(0), input = get_global_id(1), i = input * HIDDEN + unit;
    change[i] = rate * blame[unit] * data[start + input] + momentum * change[i];
    weights[i] += change[i];
}
