// Cooperative groups in terms of ids, barriers and shuffles, so that they are counted as those.
// A coalesced group is taken for a whole warp.
__device__ void __hetsched_wait_for_the_grid();

namespace cooperative_groups {
__device__ inline unsigned rank_in_block() {
    return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}
__device__ inline unsigned block_size() { return blockDim.x * blockDim.y * blockDim.z; }

struct thread_group {
    unsigned count;
    __device__ unsigned size() const { return count; }
    __device__ unsigned num_threads() const { return count; }
    __device__ unsigned thread_rank() const { return rank_in_block() % count; }
    __device__ void sync() const { if (count > 32) __syncthreads(); else __syncwarp(); }
};

struct thread_block {
    __device__ static unsigned size() { return block_size(); }
    __device__ static unsigned num_threads() { return block_size(); }
    __device__ static unsigned thread_rank() { return rank_in_block(); }
    __device__ static void sync() { __syncthreads(); }
    __device__ static dim3 thread_index() { return threadIdx; }
    __device__ static dim3 group_index() { return blockIdx; }
    __device__ static dim3 group_dim() { return blockDim; }
    __device__ static dim3 dim_threads() { return blockDim; }
    __device__ operator thread_group() const { return {block_size()}; }
};

struct grid_group {
    __device__ static bool is_valid() { return true; }
    __device__ static size_t num_blocks() { return (size_t)gridDim.x * gridDim.y * gridDim.z; }
    __device__ static size_t block_rank() {
        return ((size_t)blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    }
    __device__ static size_t size() { return num_blocks() * block_size(); }
    __device__ static size_t num_threads() { return size(); }
    __device__ static size_t thread_rank() { return block_rank() * block_size() + rank_in_block(); }
    __device__ static dim3 block_index() { return blockIdx; }
    __device__ static dim3 group_dim() { return gridDim; }
    __device__ static dim3 dim_blocks() { return gridDim; }
    __device__ static void sync() { __syncthreads(); __hetsched_wait_for_the_grid(); }
};

template <unsigned N, class Parent = void> struct thread_block_tile {
    __device__ static constexpr unsigned size() { return N; }
    __device__ static constexpr unsigned num_threads() { return N; }
    __device__ static unsigned thread_rank() { return rank_in_block() & (N - 1); }
    __device__ static unsigned meta_group_rank() { return rank_in_block() / N; }
    __device__ static unsigned meta_group_size() { return (block_size() + N - 1) / N; }
    __device__ static void sync() { if (N > 32) __syncthreads(); else __syncwarp(); }
    template <class T> __device__ static T shfl(T v, int i) { return __shfl_sync(~0u, v, i); }
    template <class T> __device__ static T shfl_up(T v, int i) { return __shfl_up_sync(~0u, v, i); }
    template <class T> __device__ static T shfl_down(T v, int i) { return __shfl_down_sync(~0u, v, i); }
    template <class T> __device__ static T shfl_xor(T v, int i) { return __shfl_xor_sync(~0u, v, i); }
    template <class T> __device__ static unsigned match_any(T v) { return __match_any_sync(~0u, v); }
    __device__ static int any(int test) { return __any_sync(~0u, test); }
    __device__ static int all(int test) { return __all_sync(~0u, test); }
    __device__ static unsigned ballot(int test) { return __ballot_sync(~0u, test); }
    __device__ operator thread_group() const { return {N}; }
};
using coalesced_group = thread_block_tile<32>;
template <unsigned = 1024> struct block_tile_memory {};

__device__ inline thread_block this_thread_block() { return {}; }
template <unsigned N> __device__ thread_block this_thread_block(block_tile_memory<N> &) { return {}; }
__device__ inline grid_group this_grid() { return {}; }
__device__ inline coalesced_group coalesced_threads() { return {}; }
__device__ inline thread_block_tile<1> this_thread() { return {}; }
template <unsigned N, class G> __device__ thread_block_tile<N> tiled_partition(const G &) { return {}; }
template <class G> __device__ thread_group tiled_partition(const G &, unsigned n) { return {n}; }
template <class G> __device__ coalesced_group binary_partition(const G &, bool) { return {}; }
template <class G, class T> __device__ coalesced_group labeled_partition(const G &, T) { return {}; }
template <class G> __device__ void sync(const G &group) { group.sync(); }
template <class G> __device__ void wait(const G &group) { group.sync(); }

template <class T> struct plus { __device__ T operator()(T a, T b) const { return a + b; } };
template <class T> struct less { __device__ T operator()(T a, T b) const { return b < a ? b : a; } };
template <class T> struct greater { __device__ T operator()(T a, T b) const { return a < b ? b : a; } };
template <class T> struct bit_and { __device__ T operator()(T a, T b) const { return a & b; } };
template <class T> struct bit_or { __device__ T operator()(T a, T b) const { return a | b; } };
template <class T> struct bit_xor { __device__ T operator()(T a, T b) const { return a ^ b; } };

template <unsigned N, class P, class T, class Op>
__device__ T reduce(const thread_block_tile<N, P> &, T value, Op op) {
    for (unsigned step = 0; step < __builtin_ctz(N); step += 1)
        value = op(value, __shfl_xor_sync(~0u, value, 1 << step));
    return value;
}
template <class G, class T, class Op = plus<T>>
__device__ T inclusive_scan(const G &group, T value, Op op = {}) { return reduce(group, value, op); }
template <class G, class T, class Op = plus<T>>
__device__ T exclusive_scan(const G &group, T value, Op op = {}) {
    return __shfl_up_sync(~0u, reduce(group, value, op), 1);
}
template <class G, class T>
__device__ void memcpy_async(const G &group, T *to, const T *from, size_t bytes) {
    for (size_t i = group.thread_rank(); i < bytes / sizeof(T); i += group.size()) to[i] = from[i];
}
}
