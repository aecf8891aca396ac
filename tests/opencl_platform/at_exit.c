// Enqueues twenty launches and returns. An exit handler then reads what they did.
#include <stdio.h>
#include <stdlib.h>

int clGetPlatformIDs(), clGetDeviceIDs(), clBuildProgram(), clSetKernelArg(),
    clEnqueueNDRangeKernel(), clEnqueueReadBuffer();
void *clCreateContext(), *clCreateCommandQueue(), *clCreateBuffer(), *clCreateProgramWithSource(),
    *clCreateKernel();

static void *queue, *total;

static void report(void) {
    int value = 0, status = clEnqueueReadBuffer(queue, total, 1, 0L, 4L, &value, 0, NULL, NULL);
    printf("%d %d\n", status, value);
}

int main(void) {
    const long all_types = 0xffffffff, copy_host_pointer = 32, one = 1;
    const char *source = "kernel void count(global int *total) { ++*total; }";
    void *platform, *device;
    clGetPlatformIDs(1, &platform, NULL);
    clGetDeviceIDs(platform, all_types, 1, &device, NULL);
    void *context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    queue = clCreateCommandQueue(context, device, 0L, NULL);
    total = clCreateBuffer(context, copy_host_pointer, 4L, &(int){0}, NULL);
    void *program = clCreateProgramWithSource(context, 1, &source, NULL, NULL);
    clBuildProgram(program, 0, NULL, "", NULL, NULL);
    void *kernel = clCreateKernel(program, "count", NULL);
    clSetKernelArg(kernel, 0, sizeof total, &total);
    for (int i = 0; i < 20; i++)
        clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &one, NULL, 0, NULL, NULL);
    return atexit(report);
}
