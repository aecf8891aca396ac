// Tensor cores. A warp moves each tile in rows of 16 bytes a thread; the product is not priced.
__device__ void __hetsched_tensor_core();

namespace nvcuda { namespace wmma {
struct matrix_a; struct matrix_b; struct accumulator; struct row_major; struct col_major;
namespace precision { typedef float tf32; }
enum layout_t { mem_row_major, mem_col_major };
__device__ inline float __float_to_tf32(float value) { return value; }

template <class Use, int M, int N, int K, class T, class Layout = void> struct fragment {
    static constexpr int width = __is_same(Use, matrix_a) == __is_same(Layout, col_major)
        ? (__is_same(Use, matrix_a) ? M : N) : K;
    static constexpr int num_elements =
        (__is_same(Use, matrix_a) ? M * K : __is_same(Use, matrix_b) ? K * N : M * N) / 32;
    struct Part { T values[num_elements]; };
    T x[num_elements];
    __device__ static unsigned offset(unsigned pitch) {
        unsigned first = (threadIdx.y * blockDim.x + threadIdx.x) % 32 * num_elements;
        return first / width * pitch + first % width;
    }
};
template <class F, class T> __device__ void fill_fragment(F &, T) {}
template <class F, class T>
__device__ void load_matrix_sync(F &tile, const T *from, unsigned pitch, layout_t = mem_row_major) {
    *(typename F::Part *)tile.x = *(const typename F::Part *)(from + F::offset(pitch));
}
template <class F, class T>
__device__ void store_matrix_sync(T *to, F &tile, unsigned pitch, layout_t) {
    *(typename F::Part *)(to + F::offset(pitch)) = *(typename F::Part *)tile.x;
}
template <class D, class A, class B, class C>
__device__ void mma_sync(D &, A &, B &, C &, bool = false) { __hetsched_tensor_core(); }
} }
