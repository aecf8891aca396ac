// cuRAND's device interface. A draw is priced as one call, and its value is unknown.
typedef struct curandState { unsigned words[12]; } curandState_t, curandStateXORWOW_t,
    curandStatePhilox4_32_10_t, curandStateMRG32k3a, curandStateMRG32k3a_t, curandStateSobol32,
    curandStateSobol32_t, curandStateSobol64, curandStateSobol64_t;
typedef unsigned curandDirectionVectors32_t[32];
typedef unsigned long long curandDirectionVectors64_t[64];
template <class... A> __device__ void curand_init(A...);
__device__ unsigned curand(curandState *);
__device__ float curand_uniform(curandState *);
__device__ float curand_normal(curandState *);
__device__ float2 curand_normal2(curandState *);
__device__ float4 curand_uniform4(curandState *);
__device__ float4 curand_normal4(curandState *);
__device__ double curand_uniform_double(curandState *);
__device__ double curand_normal_double(curandState *);
