// cuComplex.h, and cuFFT's names for its types.
typedef float2 cuComplex, cuFloatComplex, cufftComplex;
typedef double2 cuDoubleComplex, cufftDoubleComplex;
#define HETSCHED_COMPLEX(T, Z, Name, f) \
    __device__ inline Z make_cu##Name(T x, T y) { return {x, y}; } \
    __device__ inline T cuCreal##f(Z a) { return a.x; } \
    __device__ inline T cuCimag##f(Z a) { return a.y; } \
    __device__ inline T cuCabs##f(Z a) { return sqrt(a.x * a.x + a.y * a.y); } \
    __device__ inline Z cuConj##f(Z a) { return {a.x, -a.y}; } \
    __device__ inline Z cuCadd##f(Z a, Z b) { return {a.x + b.x, a.y + b.y}; } \
    __device__ inline Z cuCsub##f(Z a, Z b) { return {a.x - b.x, a.y - b.y}; } \
    __device__ inline Z cuCmul##f(Z a, Z b) { return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; }
HETSCHED_COMPLEX(float, float2, FloatComplex, f)
HETSCHED_COMPLEX(double, double2, DoubleComplex, )
#define make_cuComplex make_cuFloatComplex
