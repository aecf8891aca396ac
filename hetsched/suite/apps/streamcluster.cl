// What each point would cost at the candidate, and what each group's points would save by it.
kernel void gain(global float *savings, global float *offer, global const float *cost,
                 global const float *points, int candidate, int n) {
    local float part[GROUP];
    int i = get_global_id(0), item = get_local_id(0);
    float squares = 0;
    for (int f = 0; f < FEATURES; f++) {
        float d = points[f * n + i] - points[f * n + candidate];
        squares += d * d;
    }
    offer[i] = squares;
    part[item] = fmax(cost[i] - squares, 0.0f);
    for (int width = GROUP / 2; width > 0; width /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (item < width) part[item] += part[item + width];
    }
    if (item == 0) savings[get_group_id(0)] = part[0];
}

kernel void reassign(global int *centre, global float *cost, global const float *offer, int candidate) {
    int i = get_global_id(0);
    if (offer[i] < cost[i]) {
        cost[i] = offer[i];
        centre[i] = candidate;
    }
}
