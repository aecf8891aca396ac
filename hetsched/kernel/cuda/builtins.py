"""What a toolkit's headers would declare, and what OpenCL calls each function."""

import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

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
    "NAN": "__int_as_float(0x7fffffff)",
    "CUDART_INF_F": "__int_as_float(0x7f800000)",
    "CUDART_NAN_F": "__int_as_float(0x7fffffff)",
    "CUDART_PI_F": "3.141592654f",
    "CUDART_PI": "3.14159265358979323846",
    "CHAR_BIT": "8",
    "UCHAR_MAX": "255",
    "SHRT_MAX": "32767",
    "USHRT_MAX": "65535",
    "INT32_MAX": "2147483647",
    "UINT32_MAX": "4294967295u",
    "LLONG_MAX": "9223372036854775807ll",
    "ULLONG_MAX": "18446744073709551615ull",
    "__linux__": "1",
    "__x86_64__": "1",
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
    "intptr_t": "long",
    "uintptr_t": "unsigned long",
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
PAIRS = {"__half2": "__half", "__nv_bfloat162": "__nv_bfloat16"}
LOADS = tuple(f"__ld{hint}" for hint in ("g", "ca", "cg", "cs", "lu", "cv"))
STORES = tuple(f"__st{hint}" for hint in ("wb", "cg", "cs", "wt"))
"""Plain accesses, with a hint for the caches."""
TEXTURES = {
    "tex1Dfetch": "int",
    **{f"tex{n}D": ", ".join(["float"] * n) for n in (1, 2, 3)},
    **{f"tex{n}DLod": ", ".join(["float"] * (n + 1)) for n in (1, 2, 3)},
    "tex1DLayered": "float, int",
    "tex2DLayered": "float, float, int",
    "texCubemap": "float, float, float",
}
QUERIES = {
    "threadIdx": "get_local_id",
    "blockIdx": "get_group_id",
    "blockDim": "get_local_size",
    "gridDim": "get_num_groups",
}

_ONE = """sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh sinpi cospi exp exp2 exp10
    expm1 log log2 log10 log1p sqrt rsqrt cbrt erf erfc tgamma lgamma floor ceil trunc rint round
    fabs logb nearbyint"""
_WITHOUT_TWIN = {
    "erf": "erfinv erfcinv erfcx normcdf normcdfinv",
    "tgamma": "j0 j1 y0 y1 cyl_bessel_i0 cyl_bessel_i1",
    "cbrt": "rcbrt",
}
"""Functions that OpenCL lacks, by one that costs about as much."""
_TWO = "pow atan2 fmod fmin fmax fdim hypot copysign remainder nextafter"
MATH = frozenset([*_ONE.split(), *_TWO.split(), "fma"])
"""OpenCL has these names too. With `f` after them, they take floats."""
_QUICK = "sin cos tan exp exp10 log log2 log10"
_QUICK_HALVES = "sin cos exp exp2 exp10 log log2 log10 sqrt rsqrt rcp tanh"
_INTEGERS = ("int", "unsigned", "long", "unsigned long", "long long", "unsigned long long")
_LONGS = {"l": "long", "ll": "long long"}
_WORDS = {
    "short": "short",
    "ushort": "unsigned short",
    "int": "int",
    "uint": "unsigned",
    "ll": "long long",
    "ull": "unsigned long long",
}
"""The integer types, as the conversions' names have them."""
_SIMD = """absdiffs absdiffu add addss addus avgs avgu cmpeq cmpges cmpgeu cmpgts cmpgtu cmples
    cmpleu cmplts cmpltu cmpne haddu maxs maxu mins minu sads sadu seteq setges setgeu setgts
    setgtu setles setleu setlts setltu setne sub subss subus"""
_SIMD_OF_ONE = ("abs", "absss", "neg", "negss")
_BFLOAT = "__nv_bfloat16"
_ROUNDINGS = {"rn": "rte", "rz": "rtz", "ru": "rtp", "rd": "rtn"}

# Each row has CUDA's name, OpenCL's, the result's type and the parameters'.
Row = tuple[str, str, str, str]


def _math() -> list[Row]:
    rows: list[Row] = []
    for names, count in ((_ONE, 1), (_TWO, 2), ("fma", 3)):
        for name in names.split():
            for suffix, type in (("f", "float"), ("", "float"), ("", "double")):
                rows.append((name + suffix, name, type, ", ".join([type] * count)))
            # For integers and mixed types, as <cmath> has.
            rows.append((name, name, "double", ", ".join("ABC"[:count])))
    for suffix, type in (("f", "float"), ("", "double")):
        rows.append((f"sincos{suffix}", "sincos", "void", f"{type}, {type}*, {type}*"))
        rows.append((f"sincospi{suffix}", "sincos", "void", f"{type}, {type}*, {type}*"))
        rows += [(name + suffix, "ldexp", type, f"{type}, int") for name in ("ldexp", "scalbn")]
        rows += [
            (f"frexp{suffix}", "frexp", type, f"{type}, int*"),
            (f"modf{suffix}", "modf", type, f"{type}, {type}*"),
            (f"remquo{suffix}", "remquo", type, f"{type}, {type}, int*"),
            (f"ilogb{suffix}", "ilogb", "int", type),
            (f"nan{suffix}", "", type, "const char*"),
            (f"rhypot{suffix}", "", type, f"{type}, {type}"),
        ]
        for twin, names in _WITHOUT_TWIN.items():
            rows += [(name + suffix, twin, type, type) for name in names.split()]
        for name, count in itertools.product(("norm", "rnorm"), (3, 4)):
            rows.append((f"{name}{count}d{suffix}", "", type, ", ".join([type] * count)))
        for name, (prefix, result) in itertools.product(("rint", "round"), _LONGS.items()):
            rows.append((prefix + name + suffix, name, result, type))
        rows += [(name, name, "bool", type) for name in ("isnan", "isinf", "isfinite", "signbit")]
        rows.append(("abs", "fabs", type, type))
    for name in ("min", "max"):
        rows += [(name, name, type, f"{type}, {type}") for type in _INTEGERS]
        rows += [(name, f"f{name}", type, f"{type}, {type}") for type in ("float", "double")]
        rows.append((name, name, "decltype(A() + B())", "A, B"))
        for prefix, type in (("u", "unsigned"), ("ll", "long long"), ("ull", "unsigned long long")):
            rows.append((prefix + name, name, type, f"{type}, {type}"))
    rows += [(f"{prefix}abs", "abs", type, type) for prefix, type in _LONGS.items()]
    return [*rows, *(("abs", "abs", type, type) for type in ("int", "long", "long long"))]


def _intrinsics() -> list[Row]:
    rows: list[Row] = [(f"__{n}f", f"native_{n}", "float", "float") for n in _QUICK.split()]
    for cuda, opencl in _ROUNDINGS.items():
        rows += [
            (f"__fmaf_{cuda}", "fma", "float", "float, float, float"),
            (f"__fsqrt_{cuda}", "sqrt", "float", "float"),
            (f"__frcp_{cuda}", "native_recip", "float", "float"),
            (f"__fdiv_{cuda}", "native_divide", "float", "float, float"),
            (f"__fmaf_ieee_{cuda}", "fma", "float", "float, float, float"),
            (f"__fma_{cuda}", "fma", "double", "double, double, double"),
            (f"__dsqrt_{cuda}", "sqrt", "double", "double"),
            (f"__drcp_{cuda}", "native_recip", "double", "double"),
            (f"__ddiv_{cuda}", "native_divide", "double", "double, double"),
            (f"__double2float_{cuda}", f"convert_float_{opencl}", "float", "double"),
        ]
        for op in ("add", "sub", "mul"):
            rows.append((f"__f{op}_{cuda}", "", "float", "float, float"))
            rows.append((f"__d{op}_{cuda}", "", "double", "double, double"))
        reals = {"float": "float", "double": "double", "half": "__half", "bfloat16": _BFLOAT}
        for (real, type), (word, whole) in itertools.product(reals.items(), _WORDS.items()):
            to_whole = f"convert_{word.replace('ll', 'long')}_{opencl}"
            rows.append((f"__{real}2{word}_{cuda}", to_whole, whole, type))
            rows.append((f"__{word}2{real}_{cuda}", f"convert_{real}_{opencl}", type, whole))
    for lanes in "24":
        rows += [(f"__v{op}{lanes}", "", "unsigned", "unsigned, unsigned") for op in _SIMD.split()]
        rows += [(f"__v{op}{lanes}", "", "unsigned", "unsigned") for op in _SIMD_OF_ONE]
    for kind, op in itertools.product(("s32", "u32", "s16x2", "u16x2"), ("max", "min")):
        for name, relu in itertools.product((f"vi{op}", f"vi{op}3", f"viadd{op}"), ("", "_relu")):
            params = ", ".join("ABC"[: 2 if name == f"vi{op}" else 3])
            rows.append((f"__{name}_{kind}{relu}", "", "A", params))
    rows += [(f"__funnelshift_{way}", "", "unsigned", "A, B, C") for way in ("l", "lc", "r", "rc")]
    rows += [(f"__{name}", "", "C", "A, B, C") for name in ("dp4a", "dp2a_lo", "dp2a_hi")]
    rows += [(f"__{name}", "", "unsigned", "A, B, C") for name in ("sad", "usad", "fns")]
    for u, type in (("", "int"), ("u", "unsigned")):
        rows += [(f"__{u}{name}", name, type, f"{type}, {type}") for name in ("hadd", "rhadd")]
        wide = f"{type.removesuffix('int')} long long"
        rows.append((f"__{u}mul64hi", "mul_hi", wide, f"{wide}, {wide}"))
    for space in ("Global", "Shared", "Constant", "Local"):
        rows.append((f"__is{space}", "", "unsigned", "const void*"))
        rows.append((f"__cvta_generic_to_{space.lower()}", "", "size_t", "const void*"))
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
        ("__tanhf", "native_tanh", "float", "float"),
        ("__clzll", "clz", "int", "long long"),
        ("__ffsll", "", "int", "long long"),
        ("__brevll", "", "unsigned long long", "unsigned long long"),
        ("__double2hiint", "", "int", "double"),
        ("__double2loint", "", "int", "double"),
        ("__hiloint2double", "", "double", "int, int"),
        ("clock", "", "long", ""),
        ("clock64", "", "long long", ""),
        ("__nanosleep", "", "void", "unsigned"),
        ("__trap", "", "void", ""),
        ("__brkpt", "", "void", ""),
        ("malloc", "", "void*", "size_t"),
        ("free", "", "void", "void*"),
        ("memcpy", "", "void*", "void*, const void*, size_t"),
        ("memset", "", "void*", "void*, int, size_t"),
    ]


def _halves(one: str, two: str, word: str) -> list[Row]:
    """The intrinsics of a 16-bit type and of its pair. `word` stands for it in their names."""
    rows: list[Row] = []
    for type, n in ((one, ""), (two, "2")):
        forms = [f"{op}{n}{end}" for op in ("add", "sub", "mul") for end in ("", "_rn", "_sat")]
        forms += [f"{op}{n}{end}" for op in ("max", "min") for end in ("", "_nan")]
        rows += [(f"__h{form}", "", type, f"{type}, {type}") for form in forms]
        rows.append((f"__h{n}div", "native_divide", type, f"{type}, {type}"))
        three = ", ".join([type] * 3)
        rows += [(f"__hfma{n}{end}", "fma", type, three) for end in ("", "_sat", "_relu")]
        rows += [(f"__h{op}{n}", "", type, type) for op in ("neg", "abs")]
        for test, u in itertools.product(("eq", "ne", "lt", "le", "gt", "ge"), ("", "u")):
            rows.append((f"__h{test}{u}{n}", "", two if n else "bool", f"{type}, {type}"))
            rows += [(f"__hb{test}{u}2", "", "bool", f"{two}, {two}")] * bool(n)
        rows.append((f"__hisnan{n}", "", two if n else "bool", type))
        for name in _QUICK_HALVES.split():
            rows.append((f"h{n}{name}", f"native_{name.replace('rcp', 'recip')}", type, type))
        rows += [(f"h{n}{name}", name, type, type) for name in ("floor", "ceil", "trunc", "rint")]
    for end in ("", *(f"_{way}" for way in _ROUNDINGS)):
        rows.append((f"__float2{word}{end}", f"convert_{word}", one, "float"))
    for name, type in (("short", "short"), ("ushort", "unsigned short")):
        rows += [(f"__{word}_as_{name}", "", type, one), (f"__{name}_as_{word}", "", one, type)]
    for side in ("low", "high"):
        rows += [
            (f"__{side}2float", "", "float", two),
            (f"__{side}2{word}", "", one, two),
            (f"__{side}2{word}2", "", two, two),
            (f"__{side}s2{word}2", "", two, f"{two}, {two}"),
        ]
    rows += [(f"operator{op}", "", two, f"{two}, {two}") for op in "+-*/"]
    rows += [(f"operator{op}=", "", f"{two}&", f"{two}&, {two}") for op in "+-*/"]
    return [
        *rows,
        ("operator-", "", two, two),
        ("__hisinf", "", "int", one),
        ("__lowhigh2highlow", "", two, two),
        (f"__{word}2float", "convert_float", "float", one),
        (f"__double2{word}", f"convert_{word}", one, "double"),
        (f"__{word}2{word}2", "", two, one),
        (f"__halves2{word}2", "", two, f"{one}, {one}"),
        (f"make_{word}2", "", two, f"{one}, {one}"),
        (f"__float2{word}2_rn", "", two, "float"),
        (f"__floats2{word}2_rn", "", two, "float, float"),
        (f"__float22{word}2_rn", "", two, "float2"),
        (f"__{word}22float2", "", "float2", two),
    ]


def _cooperation() -> list[Row]:
    atomics = {name: name.lower() for name in ("Add", "Sub", "Min", "Max", "And", "Or", "Xor")}
    atomics |= {"Exch": "xchg", "Inc": "inc", "Dec": "dec"}
    same = "typename __same<A>::type"
    rows: list[Row] = []
    for scope in ("", "_block", "_system"):
        for cuda, opencl in atomics.items():
            rows.append((f"atomic{cuda}{scope}", f"atomic_{opencl}", "A", f"A*, {same}"))
        rows.append((f"atomicCAS{scope}", "atomic_cmpxchg", "A", f"A*, {same}, {same}"))
    for op in ("add", "min", "max", "and", "or", "xor"):
        rows.append((f"__reduce_{op}_sync", f"sub_group_reduce_{op}", "A", "unsigned, A"))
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
        ("__match_any_sync", "sub_group_match", "unsigned", "unsigned, A"),
        ("__match_all_sync", "sub_group_match", "unsigned", "unsigned, A, int*"),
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
for _two, _one in PAIRS.items():
    _ROWS += _halves(_one, _two, _one.rpartition("_")[2])
OPENCL_NAMES = {cuda: opencl or cuda for cuda, opencl, *_ in _ROWS}


def declaration(row: Row) -> str:
    name, _, result, params = row
    generic = ", ".join(f"class {letter}" for letter in sorted({*re.findall(r"\b[ABC]\b", params)}))
    return f"template <{generic}> " * bool(generic) + f"__device__ {result} {name}({params});"


def _vector(name: str, count: int) -> str:
    element, fields = ELEMENTS[name], ", ".join("xyzw"[:count])
    params = ", ".join(f"{element} {field}" for field in "xyzw"[:count])
    alignment = f"sizeof({element}) * {count if count != 3 else 1}"
    return (
        f"struct __align__({alignment} < 16 ? {alignment} : 16) {name}{count} "
        f"{{ {element} {fields}; }};"
        f"__device__ inline {name}{count} make_{name}{count}({params}) "
        f"{{ return {{{fields}}}; }}"
    )


_BASICS = "\n".join(
    [
        *(f"#define __{w}__ __attribute__(({w}))" for w in ("global", "device", "host", "shared")),
        """#define __constant__ __attribute__((constant))
        #define __managed__ __device__
        #define __grid_constant__
        #define __cluster_dims__(...)
        #define __maxnreg__(n)
        #define __forceinline__ inline
        #define __align__(n) __attribute__((aligned(n)))
        #define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))
        typedef unsigned long size_t; typedef long ptrdiff_t, clock_t;
        typedef _Float16 __half, half; typedef __bf16 __nv_bfloat16, nv_bfloat16;
        template <class A> struct __same { typedef A type; };""",
        *(f"typedef {type} {name};" for name, type in TYPEDEFS.items()),
        *(_vector(name, count) for name in ELEMENTS for count in (1, 2, 3, 4)),
        *(
            f"typedef struct __align__(4) {two} {{ {one} x, y; {two}() = default; "
            f"__device__ {two}({one}, {one}); }} {two[2:]};"
            for two, one in PAIRS.items()
        ),
        """typedef uint3 dim3;
        extern const __device__ uint3 threadIdx, blockIdx, blockDim, gridDim;
        constexpr int warpSize = 32;
        extern "C" __device__ int printf(const char*, ...);
        enum cudaTextureReadMode { cudaReadModeElementType, cudaReadModeNormalizedFloat };
        enum cudaSurfaceBoundaryMode {
            cudaBoundaryModeZero, cudaBoundaryModeClamp, cudaBoundaryModeTrap };
        template <class A, int = 1, cudaTextureReadMode = cudaReadModeElementType>
        struct __attribute__((device_builtin_texture_type)) texture { A element; };
        struct cudaExtent { size_t width, height, depth; };
        struct cudaPitchedPtr { void *ptr; size_t pitch, xsize, ysize; };
        typedef struct cudaTextureObject_t { long handle; } cudaSurfaceObject_t;""",
        *(f"template <class A> __device__ A {name}(const A*);" for name in LOADS),
        *(f"template <class A, class B> __device__ void {name}(A*, B);" for name in STORES),
        *(
            f"template <class A> __device__ A {name}(cudaTextureObject_t, {at});"
            "template <class A, int N, cudaTextureReadMode M> "
            f"__device__ A {name}(texture<A, N, M>, {at});"
            for name, at in TEXTURES.items()
        ),
        *(
            f"template <class A> __device__ void surf{n}Dwrite(A, cudaSurfaceObject_t{', int' * n},"
            " cudaSurfaceBoundaryMode = cudaBoundaryModeTrap);"
            f"template <class A> __device__ A surf{n}Dread(cudaSurfaceObject_t{', int' * n},"
            " cudaSurfaceBoundaryMode = cudaBoundaryModeTrap);"
            for n in (1, 2, 3)
        ),
    ]
)
_LIBRARIES = {
    "standard.cuh": r"\bstd\b",
    "groups.cuh": r"\bcooperative_groups\b",
    "matrices.cuh": r"\bnvcuda\b",
    "complex.cuh": r"\bcu(fft|Float|Double)*Complex\b",
    "random.cuh": r"\bcurand",
}
"""Stand-ins for headers, in the folder `headers`, and what shows that a text needs each."""


def prelude(
    text: str, declared: Callable[[Row], str] = declaration, first: Sequence[str] = ()
) -> str:
    """What `text` needs of a toolkit's headers. All of it would take long to parse."""
    folder = Path(__file__).with_name("headers")
    needed = [name for name, sign in _LIBRARIES.items() if re.search(sign, text)]
    libraries = [(folder / name).read_text() for name in needed]
    words = set(re.findall(r"\w+", " ".join([text, *libraries])))
    rows = [row for row in _ROWS if row[0] in words or row[0].startswith("operator")]
    usable = dict.fromkeys(name for name, *_ in rows if name.isidentifier())
    standard = "".join(f"using ::{name};" for name in usable)
    return "\n".join(
        [_BASICS, *first, *map(declared, rows), f"namespace std {{ {standard} }}", *libraries]
    )
