import codecs

import pytest

from hetsched import BuildError, HetschedError, UsageError
from hetsched.kernel.analysis import read_program
from hetsched.kernel.source import MAX_SOURCE_BYTES, load_source


def read(source, options=""):
    return read_program(load_source(source, options))


def kernel(body, before="", params="global int *a, global const int *b, int n"):
    info = read(f"{before}\nkernel void k({params}) {{\n{body}\n}}")
    assert not info.module.errors
    return info.kernels["k"]


@pytest.mark.parametrize(
    ("body", "before", "writes"),
    [
        ("int x = a[0] + b[a[1]];", "", ""),
        ("a[b[0]] = b[1];", "", "a"),
        ("0[a]++;", "", "a"),
        ("((global int *)b)[0] = a[0];", "", "b"),
        ("*(global int *)((size_t)b + 4) = 1;", "", "b"),
        ("global const int *p = n ? a : b; *(global int *)p = 1;", "", "ab"),
        (
            "global int *p = 0, *q = 0; for (int i = 0; i < n; i++) "
            "{ if (q) *q = 1; q = p; p = a; }",
            "",
            "a",
        ),
        ("atomic_add(a + 1, b[0]);", "", "a"),
        ("vstore4(vload4(0, b), 0, a);", "", "a"),
        ("int4 v = vload4(0, a);", "", ""),
        ("fract(1.5f, (global float *)a);", "", "a"),
        ("((global int4 *)a)[0].xy = (int2)(1, 2);", "", "a"),
        ("((global int4 *)a)[0][1] = 2;", "", "a"),
        ("local int t[4]; async_work_group_copy(t, a, 4, 0);", "", ""),
        ("local int t[4]; async_work_group_copy(a, t, 4, 0);", "", "a"),
        (
            "put(a, get(b));",
            "int get(global const int *p) { return *p; } void put(global int *p, int v) "
            "{ *p = v; }",
            "a",
        ),
        ("get(a);", "int get(global int *p) { return *p; }", ""),
        ("*next(a) = 1;", "global int *next(global int *p) { return p + 1; }", "a"),
        ("S s = {a}; s.p[0] = 1;", "typedef struct { global int *p; } S;", "a"),
        ("S s = {a}; n = s.p[0];", "typedef struct { global int *p; } S;", ""),
        (
            "S s = {a}; put(&s);",
            "typedef struct { global int *p; } S; void put(S *s) { *s->p = 1; }",
            "a",
        ),
        (
            "global int *p; aim(&p, a); *p = 1;",
            "void aim(global int **p, global int *to) { *p = to; }",
            "a",
        ),
        ("global int *all[2] = {0, a}; all[n][0] = 1;", "", "a"),
        ("SET(a);", "#define SET(x) x[0] = 1", "a"),
        ("switch (n) { case 1: break; default: a[0] = 1; }", "", "a"),
        ("goto end; again: a[0] = 1; end: if (n) goto again;", "", "a"),
        ("#if 0\na[0] = 1;\n#endif", "", ""),
        ("#ifdef __NV_CL_C_VERSION\na[0] = 1;\n#endif", "", "a"),
        ("#if !defined(cl_khr_fp64) && __OPENCL_VERSION__ >= 200\na[0] = 1;\n#endif", "", "a"),
        ("#if UINT_MAX > 65535\na[0] = 1;\n#endif", "", "a"),
        ("#ifdef CLK_LOCAL_MEM_FENCE\na[0] = 1;\n#endif", "", "a"),
        ("#if V == 200\na[0] = 1;\n#endif", "#define V __OPENCL_C_VERSION__", "a"),
        ("put(a);", "void put(global int p[]) { atomic_inc(p + 1); }", "a"),
        ("put(a);", "void put(global int p[]) { global int *q = (p++, p + 1); *q = 1; }", "a"),
        (
            "S s = {a, b}; *s.to = *s.from;",
            "typedef struct { global int *to; global const int *from; } S;",
            "a",
        ),
        (
            "U u; u.from = b; *u.to = 1;",
            "typedef union { global int *to; global const int *from; } U;",
            "b",
        ),
        ("__builtin_memcpy(a + n, b + n, 4);", "", "a"),
        ("__builtin_memset((global int *)b, 0, 4);", "", "b"),
        ("__atomic_store_n(a, 1, 0);", "", "a"),
        ("({ a[0] = 1; });", "", "a"),
        ("S s = {a}; linked(s);", "typedef struct { global int *p; } S; void linked(S);", "a"),
        ("((global int *)b)[a - b] = 1;", "", "ab"),
        ("((global char *)0)[(ulong)a] = 1;", "", "a"),
        (
            "local uint t[2]; t[0] = (ulong)a; t[1] = (ulong)a >> 32; "
            "**(global int *local *)t = 1;",
            "",
            "a",
        ),
        ("if ((size_t)a % 16 == 0) n = sizeof(a[0]) + (a + 2 - a);", "", ""),
        ('S s = {1}; printf("a %d", s.a + b[0]);', "typedef struct { int a; } S;", ""),
        ("n = -MINUS; a[0] = 1e-1;", "#define MINUS -1", "a"),
    ],
)
def test_written_arguments(body, before, writes):
    assert kernel(body, before).writes == set(writes)


def test_read_arguments():
    assert kernel("a[0] = b[0];").reads == {"b"}
    assert kernel("a[0] += 1;").reads == {"a"}


def test_what_only_a_vendor_can_parse_counts_as_written_unless_const():
    info = read("kernel void k(global int *a, global const int *b) { vendor_call(a, b); }")
    assert "<source>:1" in info.module.errors[0]
    assert info.kernels["k"].writes == {"a"}


def test_types_are_resolved_through_typedefs_and_macros():
    source = (
        "typedef REAL real; typedef real2 pair; kernel void k(real x, global pair v[], size_k n) {}"
    )
    info = read("typedef ushort size_k;\n#define real2 float2\n" + source, "-D REAL=double")
    assert [str(p.type) for p in info.kernels["k"].params] == ["double", "global float2*", "ushort"]
    assert info.kernels["k"].needs_doubles


def test_scalars_that_steer_control_flow():
    body = "for (int i = trips; i; i--) if (i < edge) a[i] = factor;"
    info = kernel(body, params="global float *a, int trips, int edge, float factor")
    assert [param.steers for param in info.params] == ["", "loop", "branch", ""]
    assert not info.data_dependent and not info.needs_doubles
    assert kernel("while (b[n]) n++;").data_dependent


def test_digest_follows_includes_and_options_but_not_comments(tmp_path):
    main, header = tmp_path / "k.cl", tmp_path / "my header.h"
    main.write_text('#include "my header.h"\n#include "my header.h"\nkernel void k(global T *a) {}')
    digests = []
    for text in (
        "struct T { int x; };",
        "/* a\nnote */ struct T { int x; }; // more",
        "struct T { long x; };",
    ):
        header.write_text(f"#pragma once\n{text}\ntypedef struct T T;")
        assert not read(main).module.errors
        digests.append(read(main).digest)
    assert digests[0] == digests[1] != digests[2] != read(main, "-DX").digest


def test_errors_name_the_file_and_line(tmp_path):
    (tmp_path / "h.h").write_text("/* one\n two */\nint f() { return missing; }")
    (tmp_path / "k.cl").write_text('#include "h.h"\n\nkernel void k() { absent; }')
    first, second = read(tmp_path / "k.cl").module.errors
    assert first.startswith("h.h:3:") and second.startswith("k.cl:3:")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("latin-1"),
        lambda text: text.encode("utf-16"),
    ],
)
def test_files_as_people_save_them(tmp_path, save):
    text = "// caf\xe9\n#define ONE \\\n 1\nkernel void k(global int *a) { a[0] = ONE; }\n"
    (tmp_path / "k.cl").write_bytes(save(text))
    assert read(tmp_path / "k.cl").digest == read(text).digest


def test_limits_and_mistakes(tmp_path):
    doubling = "".join(f"#define M{i + 1} M{i} M{i}\n" for i in range(40))
    with pytest.raises(BuildError, match="limit"):
        read(f"#define M0 ;\n{doubling}kernel void k() {{ M40 }}")
    with pytest.raises(HetschedError, match="limit"):
        read(" " * (MAX_SOURCE_BYTES + 1))
    with pytest.raises(UsageError, match="Path"):
        read("kernels/blur.cl")
    with pytest.raises(UsageError, match="No such file"):
        read(tmp_path / "absent.cl")


def test_packed_structs_and_signatures_that_depend_on_the_device():
    packed = "#pragma pack(push, 1)\ntypedef struct { char c; int i; } P;\n#pragma pack(pop)"
    assert kernel("", packed, "P p").params[0].type.size == 5
    either = "#if __OPENCL_VERSION__ >= 200\n#define T float\n#else\n#define T int\n#endif"
    assert "float on some devices and int on others" in kernel("", either, "T x").varying
    with pytest.raises(BuildError, match="CL9"):
        read("kernel void k() {}", "-cl-std=CL9")
