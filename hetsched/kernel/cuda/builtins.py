"""What a toolkit's headers would declare, and what OpenCL calls each function."""

import re

MACROS = {
    "__CUDACC__": "1",
    "__CUDA_ARCH__": "800",
    "__cplusplus": "201703L",
    "NULL": "0",
    "CUDART_VERSION": "12000",
    "CUDA_VERSION": "12000",
    "__CUDACC_VER_MAJOR__": "12",
    "FLT_MAX": "3.402823466e38f",
    "FLT_MIN": "1.175494351e-38f",
    "FLT_EPSILON": "1.19209290e-7f",
    "DBL_MAX": "1.7976931348623157e308",
    "DBL_MIN": "2.2250738585072014e-308",
    "DBL_EPSILON": "2.220446049250313e-16",
    "INFINITY": "__int_as_float(0x7f800000)",
    "INT_MAX": "2147483647",
    "INT_MIN": "(-2147483647 - 1)",
    "UINT_MAX": "4294967295u",
    "M_PI": "3.14159265358979323846",
    "M_E": "2.7182818284590452354",
    "RAND_MAX": "2147483647",
    "M_SQRT2": "1.41421356237309504880",
    "M_SQRT1_2": "0.70710678118654752440",
    "assert(test)": "((void)0)",
    "HIP_DYNAMIC_SHARED(type, name)": "extern __shared__ type name[];",
    **{
        f"hip{name[0].upper()}{name[1:]}_{axis}": f"{name}.{axis}"
        for name in ("threadIdx", "blockIdx", "blockDim", "gridDim")
        for axis in "xyz"
    },
}
"""These are expanded in the text, so that coarsened code needs no header."""
TYPEDEFS = {
    "uint": "unsigned",
    "ushort": "unsigned short",
    "ulong": "unsigned long",
    "int8_t": "signed char",
    "int16_t": "short",
    "int32_t": "int",
    "int64_t": "long",
    "uint8_t": "unsigned char",
    "uint16_t": "unsigned short",
    "uint32_t": "unsigned",
    "uint64_t": "unsigned long",
}
ELEMENTS = {
    "char": "signed char",
    "uchar": "unsigned char",
    "short": "short",
    "ushort": "unsigned short",
    "int": "int",
    "uint": "unsigned",
    "long": "long",
    "ulong": "unsigned long",
    "longlong": "long long",
    "ulonglong": "unsigned long long",
    "float": "float",
    "double": "double",
}
"""The vector types' names, without their lengths."""
VECTOR = re.compile(rf"({'|'.join(ELEMENTS)})([1-4])")
QUERIES = {
    "threadIdx": "get_local_id",
    "blockIdx": "get_group_id",
    "blockDim": "get_local_size",
    "gridDim": "get_num_groups",
}

_ONE = """sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh sinpi cospi exp exp2 exp10
    expm1 log log2 log10 log1p sqrt rsqrt cbrt erf erfc tgamma lgamma floor ceil trunc rint round
    fabs"""
_TWO = "pow atan2 fmod fmin fmax fdim hypot copysign remainder nextafter"
_QUICK = "sin cos tan exp exp10 log log2 log10"
_INTEGERS = ("int", "unsigned", "long", "unsigned long", "long long", "unsigned long long")
_ROUNDINGS = {"rn": "rte", "rz": "rtz", "ru": "rtp", "rd": "rtn"}

# Each row has CUDA's name, OpenCL's, the result's type and the parameters'.
_Row = tuple[str, str, str, str]


def _math() -> list[_Row]:
    rows: list[_Row] = []
    for names, count in ((_ONE, 1), (_TWO, 2), ("fma", 3)):
        for name in names.split():
            for suffix, type in (("f", "float"), ("", "float"), ("", "double")):
                rows.append((name + suffix, name, type, ", ".join([type] * count)))
            # For integers and mixed types, as <cmath> has.
            rows.append((name, name, "double", ", ".join("ABC"[:count])))
    for suffix, type in (("f", "float"), ("", "double")):
        rows.append((f"sincos{suffix}", "sincos", "void", f"{type}, {type}*, {type}*"))
        rows.append((f"ldexp{suffix}", "ldexp", type, f"{type}, int"))
        rows += [(name, name, "bool", type) for name in ("isnan", "isinf", "isfinite", "signbit")]
        rows.append(("abs", "fabs", type, type))
    for name in ("min", "max"):
        rows += [(name, name, type, f"{type}, {type}") for type in _INTEGERS]
        rows += [(name, f"f{name}", type, f"{type}, {type}") for type in ("float", "double")]
        rows.append((name, name, "decltype(A() + B())", "A, B"))
    return [*rows, *(("abs", "abs", type, type) for type in ("int", "long", "long long"))]


def _intrinsics() -> list[_Row]:
    rows: list[_Row] = [(f"__{n}f", f"native_{n}", "float", "float") for n in _QUICK.split()]
    for cuda, opencl in _ROUNDINGS.items():
        rows += [
            (f"__fmaf_{cuda}", "fma", "float", "float, float, float"),
            (f"__fsqrt_{cuda}", "sqrt", "float", "float"),
            (f"__frcp_{cuda}", "native_recip", "float", "float"),
            (f"__fdiv_{cuda}", "native_divide", "float", "float, float"),
            (f"__float2int_{cuda}", f"convert_int_{opencl}", "int", "float"),
            (f"__float2uint_{cuda}", f"convert_uint_{opencl}", "unsigned", "float"),
            (f"__int2float_{cuda}", f"convert_float_{opencl}", "float", "int"),
        ]
        for op in ("add", "sub", "mul"):
            rows.append((f"__f{op}_{cuda}", "", "float", "float, float"))
            rows.append((f"__d{op}_{cuda}", "", "double", "double, double"))
    return [
        *rows,
        ("__powf", "native_powr", "float", "float, float"),
        ("__fdividef", "native_divide", "float", "float, float"),
        ("fdividef", "native_divide", "float", "float, float"),
        ("__frsqrt_rn", "rsqrt", "float", "float"),
        ("__sincosf", "native_sincos", "void", "float, float*, float*"),
        ("__saturatef", "", "float", "float"),
        ("__mul24", "mul24", "int", "int, int"),
        ("__umul24", "mul24", "unsigned", "unsigned, unsigned"),
        ("__mulhi", "mul_hi", "int", "int, int"),
        ("__umulhi", "mul_hi", "unsigned", "unsigned, unsigned"),
        ("__popc", "popcount", "int", "unsigned"),
        ("__popcll", "popcount", "int", "unsigned long long"),
        ("__clz", "clz", "int", "int"),
        ("__ffs", "", "int", "int"),
        ("__brev", "", "unsigned", "unsigned"),
        ("__byte_perm", "", "unsigned", "unsigned, unsigned, unsigned"),
        ("__float_as_int", "as_int", "int", "float"),
        ("__float_as_uint", "as_uint", "unsigned", "float"),
        ("__int_as_float", "as_float", "float", "int"),
        ("__uint_as_float", "as_float", "float", "unsigned"),
        ("__double_as_longlong", "as_long", "long long", "double"),
        ("__longlong_as_double", "as_double", "double", "long long"),
        ("clock", "", "long", ""),
        ("clock64", "", "long long", ""),
    ]


def _cooperation() -> list[_Row]:
    atomics = {name: name.lower() for name in ("Add", "Sub", "Min", "Max", "And", "Or", "Xor")}
    atomics |= {"Exch": "xchg", "Inc": "inc", "Dec": "dec"}
    rows: list[_Row] = [
        (f"atomic{cuda}", f"atomic_{opencl}", "A", "A*, typename __same<A>::type")
        for cuda, opencl in atomics.items()
    ]
    for suffix, mask in (("", ""), ("_sync", "unsigned, ")):
        rows += [
            (f"__shfl{way}{suffix}", f"sub_group_shuffle{way}", "A", f"{mask}A, int, int = 32")
            for way in ("", "_up", "_down", "_xor")
        ]
        rows += [
            (f"__{vote}{suffix}", f"sub_group_{vote}", "unsigned", f"{mask}int")
            for vote in ("any", "all", "ballot")
        ]
    return [
        *rows,
        (
            "atomicCAS",
            "atomic_cmpxchg",
            "A",
            "A*, typename __same<A>::type, typename __same<A>::type",
        ),
        ("__activemask", "sub_group_ballot", "unsigned", ""),
        ("__syncwarp", "sub_group_barrier", "void", "unsigned = 0xffffffff"),
        ("__syncthreads", "barrier", "void", ""),
        ("__syncthreads_count", "work_group_reduce_add", "int", "int"),
        ("__syncthreads_and", "work_group_all", "int", "int"),
        ("__syncthreads_or", "work_group_any", "int", "int"),
        *(
            (f"__threadfence{scope}", "mem_fence", "void", "")
            for scope in ("", "_block", "_system")
        ),
    ]


_ROWS = [*_math(), *_intrinsics(), *_cooperation()]
OPENCL_NAMES = {cuda: opencl or cuda for cuda, opencl, *_ in _ROWS}


def _declared(row: _Row) -> str:
    name, _, result, params = row
    generic = ", ".join(f"class {letter}" for letter in sorted({*re.findall(r"\b[ABC]\b", params)}))
    return f"template <{generic}> " * bool(generic) + f"__device__ {result} {name}({params});"


def _vector(name: str, count: int) -> str:
    element, fields = ELEMENTS[name], ", ".join("xyzw"[:count])
    alignment = f"sizeof({element}) * {count if count != 3 else 1}"
    return (
        f"struct __align__({alignment} < 16 ? {alignment} : 16) {name}{count} "
        f"{{ {element} {fields}; }};"
        f"__device__ {name}{count} make_{name}{count}({', '.join([element] * count)});"
    )


PRELUDE = "\n".join(
    [
        *(f"#define __{w}__ __attribute__(({w}))" for w in ("global", "device", "host", "shared")),
        """#define __constant__ __attribute__((constant))
        #define __managed__ __device__
        #define __forceinline__ inline
        #define __align__(n) __attribute__((aligned(n)))
        #define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))
        typedef unsigned long size_t; typedef long ptrdiff_t;
        template <class A> struct __same { typedef A type; };""",
        *(f"typedef {type} {name};" for name, type in TYPEDEFS.items()),
        *(_vector(name, count) for name in ELEMENTS for count in (1, 2, 3, 4)),
        *map(_declared, _ROWS),
        """typedef uint3 dim3;
        extern const __device__ uint3 threadIdx, blockIdx, blockDim, gridDim;
        constexpr int warpSize = 32;
        extern "C" __device__ int printf(const char*, ...);
        template <class A> __device__ A __ldg(const A*);
        enum cudaTextureReadMode { cudaReadModeElementType, cudaReadModeNormalizedFloat };
        template <class A, int = 1, cudaTextureReadMode = cudaReadModeElementType>
        struct __attribute__((device_builtin_texture_type)) texture { A element; };
        struct cudaTextureObject_t { long handle; };
        template <class A> __device__ A tex1Dfetch(cudaTextureObject_t, int);
        template <class A> __device__ A tex1D(cudaTextureObject_t, float);
        template <class A> __device__ A tex2D(cudaTextureObject_t, float, float);""",
        *(
            "template <class A, int N, cudaTextureReadMode M> "
            f"__device__ A {name}(texture<A, N, M>, {at});"
            for name, at in (("tex1Dfetch", "int"), ("tex1D", "float"), ("tex2D", "float, float"))
        ),
        "namespace std {",
        *(
            f"using ::{name};"
            for name in (*_ONE.split(), *_TWO.split(), "min", "max", "abs", "size_t")
        ),
        "}",
    ]
)
