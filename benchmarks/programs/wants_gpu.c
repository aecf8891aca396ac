// A program that insists on a GPU, as most do: wants_gpu hash|waves ROUNDS
// Without one it says so and exits with status 0, as some of Rodinia's do.
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

// Declared here, so that only the loader is needed to build it: cc wants_gpu.c -l:libOpenCL.so.1
typedef void *H;
typedef unsigned long Bits;
int clGetPlatformIDs(unsigned, H *, unsigned *);
int clGetDeviceIDs(H, Bits, unsigned, H *, unsigned *);
int clGetDeviceInfo(H, unsigned, size_t, void *, size_t *);
H clCreateContextFromType(void *, Bits, void *, void *, int *);
H clCreateCommandQueue(H, H, Bits, int *);
H clCreateProgramWithSource(H, unsigned, const char **, void *, int *);
int clBuildProgram(H, unsigned, H *, const char *, void *, void *);
H clCreateKernel(H, const char *, int *);
H clCreateBuffer(H, Bits, size_t, void *, int *);
int clSetKernelArg(H, unsigned, size_t, void *);
int clEnqueueNDRangeKernel(H, H, unsigned, void *, size_t *, void *, unsigned, void *, void *);
int clFinish(H);
enum { GPU = 4, DEVICE_TYPE = 0x1000, DEVICE_NAME = 0x102B };

static const char *source =
    "kernel void hash(global uint *a, int n) { uint h = get_global_id(0);"
    "  if (h % 64 == 0) while (n--) h = (h ^ (h >> 15)) * 2246822519u; a[get_global_id(0)] = h; }"
    "kernel void waves(global float *a, int n) { float x = get_global_id(0);"
    "  while (n--) x = sin(x) + 1; a[get_global_id(0)] = x; }";

int main(int argc, char **argv) {
    H platform, device;
    unsigned platforms, devices;
    if (argc < 3) return 2;
    if (clGetPlatformIDs(1, &platform, &platforms) || clGetDeviceIDs(platform, GPU, 1, &device, &devices)) {
        puts("no GPU");
        return 0;
    }
    char name[256];
    Bits type;
    int error, rounds = atoi(argv[2]);
    size_t items = 1 << 16;
    clGetDeviceInfo(device, DEVICE_NAME, sizeof name, name, NULL);
    clGetDeviceInfo(device, DEVICE_TYPE, sizeof type, &type, NULL);
    printf("platforms %u, devices %u, type %lu, %s\n", platforms, devices, type, name);
    H context = clCreateContextFromType(NULL, GPU, NULL, NULL, &error);
    if (error) return 1;
    H queue = clCreateCommandQueue(context, device, 0, &error);
    H program = clCreateProgramWithSource(context, 1, &source, NULL, &error);
    clBuildProgram(program, 1, &device, "", NULL, NULL);
    H kernel = clCreateKernel(program, argv[1], &error), buffer = clCreateBuffer(context, 1, 4 * items, NULL, &error);
    clSetKernelArg(kernel, 0, sizeof buffer, &buffer);
    clSetKernelArg(kernel, 1, sizeof rounds, &rounds);
    return clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &items, NULL, 0, NULL, NULL) || clFinish(queue);
}
