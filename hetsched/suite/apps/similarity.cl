// documents[t * n + i] is the weight of term t in document i.

// Damps the counts, and scales each document to length one.
kernel void weigh(global float *documents, int n, int terms) {
    int i = get_global_id(0);
    float squares = 0;
    for (int t = 0; t < terms; t++) {
        float weight = log1p(documents[t * n + i]);
        documents[t * n + i] = weight;
        squares += weight * weight;
    }
    for (int t = 0; t < terms; t++) documents[t * n + i] *= rsqrt(squares);
}

kernel void map_pairs(global float *scores, global const float *documents, int n, int terms) {
    int i = get_global_id(0), j = get_global_id(1);
    float sum = 0;
    for (int t = 0; t < terms; t++) sum += documents[t * n + i] * documents[t * n + j];
    scores[j * n + i] = sum;
}

kernel void reduce_nearest(global float *best, global const float *scores, int n) {
    int i = get_global_id(0);
    float greatest = 0;
    for (int j = 0; j < n; j++) greatest = fmax(greatest, j == i ? 0 : scores[j * n + i]);
    best[i] = greatest;
}
