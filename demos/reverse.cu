// CUDA with its host code, for `hetsched analyze`, `explain` and `coarsen`.
#include <cuda_runtime.h>

template <typename T, int BLOCK> __global__ void reverse(T *data) {
    __shared__ T tile[BLOCK];
    int i = blockIdx.x * BLOCK + threadIdx.x;
    tile[threadIdx.x] = data[i];
    __syncthreads();
    data[i] = tile[BLOCK - 1 - threadIdx.x];
}

int main() {
    float *data;
    cudaMalloc(&data, 4096 * 256 * sizeof(float));
    reverse<float, 256><<<4096, 256>>>(data);
    return cudaDeviceSynchronize();
}
