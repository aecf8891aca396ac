// points[f * n + i] is feature f of point i.

kernel void assign(global int *nearest, global const float *points, global const float *centres, int n) {
    int i = get_global_id(0), best = 0;
    float least = INFINITY;
    for (int c = 0; c < CLUSTERS; c++) {
        float squares = 0;
        for (int f = 0; f < FEATURES; f++) {
            float d = points[f * n + i] - centres[c * FEATURES + f];
            squares += d * d;
        }
        if (squares < least) {
            least = squares;
            best = c;
        }
    }
    nearest[i] = best;
}

// Each work-item sums one feature over one chunk of the points. The last "feature" counts them.
kernel void accumulate(global float *sums, global const float *points, global const int *nearest, int n) {
    int f = get_global_id(0), chunk = get_global_id(1), length = n / get_global_size(1);
    float own[CLUSTERS];
    for (int c = 0; c < CLUSTERS; c++) own[c] = 0;
    for (int i = chunk * length; i < (chunk + 1) * length; i++)
        own[nearest[i]] += f < FEATURES ? points[f * n + i] : 1;
    for (int c = 0; c < CLUSTERS; c++) sums[(chunk * CLUSTERS + c) * (FEATURES + 1) + f] = own[c];
}
