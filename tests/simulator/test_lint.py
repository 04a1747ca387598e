"""Each planted mistake is one that Metal refuses, and each repair one that it takes."""

import subprocess

import pytest

from tests.simulator.metal import NATIVE, PRELUDE, MetalError, lint


def source(body="", before=""):
    return f"""{PRELUDE}{before}
    kernel void main0(device float* out [[buffer(0)]], constant float* table [[buffer(1)]]) {{
      threadgroup float tile[8]; float x = 1; {body}
    }}"""


# The text with {} for the place that matters, the mistake, its repair, and part of the message.
IN_A_KERNEL = {
    "double": ("{} y = x;", "double", "float", "'double' is not supported"),
    "long long": ("{} y = 0;", "long long", "long", "'long long'"),
    "long long literal": ("long y = 1{};", "LL", "L", "'long long'"),
    "lambda": ("auto f = {};", "[&] { return x; }", "tile[0]", "lambdas"),
    "goto": ("{}", "goto end; end:;", "return;", "'goto'"),
    "static local": ("{} int n = 1;", "static", "constexpr", "cannot be static"),
    "variable length": ("float a[{}];", "int(x)", "4", "not a constant"),
    "stage as a name": ("int {} = 0;", "vertex", "local", "reserved word"),
    "space as a name": ("int {} = 0;", "thread", "global", "expected"),
    "type as a name": ("int {} = 0;", "half", "generic", "error"),
    "compiler builtin": ("x = {}(x);", "__builtin_expf", "exp", "reserved word"),
    "unknown attribute": ("[[{}]] int y;", "aligned", "maybe_unused", "unknown attribute"),
    "spaceless pointer": ("{} float* p = &x;", "", "thread", "address space"),
    "spaceless reference": ("const {} float& r = x;", "", "thread", "address space"),
    "spaceless cast": ("x = (({} float4*)out)->x;", "", "device", "address space"),
    "device as thread": ("{} float* p = out;", "thread", "device", "cannot initialize"),
    "constant as device": ("const {} float* p = table;", "device", "constant", "cannot initialize"),
    "threadgroup as device": ("{} float* p = tile;", "device", "threadgroup", "cannot initialize"),
    "cast between spaces": ("auto p = ({} int*)tile;", "device", "threadgroup", "cast"),
    "write to constant": ("{}[0] = x;", "table", "out", "read-only"),
    "threadgroup initializer": ("threadgroup float y{};", " = 0", "", "initializer"),
    "mixed max": ("x = max(x, {});", "0", "0.0", "ambiguous"),
    "mixed min": ("x = min(1u, {});", "int(x)", "uint(x)", "ambiguous"),
    "float to bfloat": ("bfloat b = {};", "x", "bfloat(x)", "conversion"),
    "float to bfloat vector": ("bfloat2 b = {};", "x", "bfloat2(x)", "conversion"),
    "bfloat math": ("bfloat b = {}(exp(bfloat(x)));", "", "bfloat", "conversion"),
    "vector conversion": ("half4 h = {}(float4(x));", "", "half4", "conversion"),
    "mixed vectors": ("float4 v = float4(x) * {}(x);", "half4", "float4", "invalid operands"),
    "component count": ("float4 v = float4(x, {}x);", "x, ", "x, x, ", "no matching constructor"),
    "missing component": ("float2 v = float2(x).{};", "xz", "yx", "no such component"),
    "wide vector": ("vec<float, {}> v;", "8", "4", "2, 3 or 4"),
    "narrowing": ("int n[] = {{{}}};", "x", "int(x)", "narrowed"),
    "as_type size": ("auto bits = as_type<{}>(x);", "ushort", "uint", "same size"),
    "bfloat reduction": ("simd_sum({}(x));", "bfloat", "half", "no matching function"),
    "long shuffle": ("simd_shuffle({}(x), 0);", "long", "int", "no matching function"),
    "matrix size": ("simdgroup_matrix<float, {0}, {0}> m;", "16", "8", "8x8"),
    "matrix from thread memory": (
        "simdgroup_float8x8 m; simdgroup_load(m, {});",
        "&x",
        "tile",
        "no matching function",
    ),
    "a lane's elements as a pair": (
        "simdgroup_float8x8 m; float2 v = m.thread_elements(){};",
        "",
        "[0]",
        "not a vector of two",
    ),
    "function that Metal lacks": ("x = {}(x);", "erf", "tanh", "undeclared"),
}

OUTSIDE_A_KERNEL = {
    "global variable": ("{} constexpr int n = 1;", "", "constant", "constant address space"),
    "static member": (
        "struct S {{ static {} constexpr int n = 1; }};",
        "",
        "constant",
        "constant address space",
    ),
    "unnamed reference": (
        "template <typename T> void f({} T&) {{}}",
        "",
        "thread",
        "address space",
    ),
    "array reference": ("void f({} float (&a)[4]) {{}}", "", "thread", "address space"),
    "member pointer": ("struct S {{ {} vec<float, 2>* p; }};", "", "device", "address space"),
    "derived class": ("struct A {{}}; struct B {} {{}};", ": A", "", "derived classes"),
    "threadgroup in a function": (
        "void f() {{ {} float t[4]; }}",
        "threadgroup",
        "thread",
        "only in a kernel",
    ),
    "method on a threadgroup object": (
        "struct S {{ int n; int get() const {} {{ return n; }} }};"
        "int f(threadgroup S& s) {{ return s.get(); }}",
        "thread",
        "threadgroup",
        "object parameter",
    ),
    "method with no address space": (
        "struct S {{ int n; inline __attribute__((const)) int get() const {} {{ return n; }} }};",
        "",
        "thread",
        "a method needs an address space",
    ),
    "recursion": (
        "int g(int n); int f(int n) {{ return g(n); }} int g(int n) {{ return {}(n - 1); }}",
        "f",
        "abs",
        "is recursive",
    ),
    "name of a type in metal::": ("constant float {} = 1;", "bias", "shift", "clashes"),
    "missing return": ("int f(int n) {{ if (n) {{ return 1; }} {} }}", "", "return 0;", "return"),
    "slot 31": ("kernel void k(device int* a [[buffer({})]]) {{}}", "31", "30", "31 buffer slots"),
    "slot used twice": (
        "kernel void k(device int* a [[buffer(0)]], device int* b [[buffer({})]]) {{}}",
        "0",
        "1",
        "used twice",
    ),
    "argument by value": ("kernel void k({} n) {{}}", "int", "constant int&", "argument"),
    "kernel with a result": ("kernel {} k() {{}}", "int", "void", "returns void"),
    "header that Metal lacks": ("#include <{}>\n", "cmath", "metal_math", "not_allowed"),
}


@pytest.mark.parametrize("name", IN_A_KERNEL | OUTSIDE_A_KERNEL)
def test_a_planted_mistake_is_refused_and_its_repair_accepted(name):
    text, mistake, repair, message = (IN_A_KERNEL | OUTSIDE_A_KERNEL)[name]
    place = "body" if name in IN_A_KERNEL else "before"
    assert message in lint(source(**{place: text.format(mistake)}))
    assert lint(source(**{place: text.format(repair)})) == ""


def remainder_lint(body):
    return lint(f"""{PRELUDE}
    template <typename T> T unoptimized(T x) {{ volatile T hidden = x; return hidden; }}
    int floor_divide(int a, int b) {{ return a / b; }}
    int floor_remainder(int a, int b) {{ return a % b; }}
    int other(int x) {{ const int v = x / 65536; return v; }}
    int f(int x, int n, int v) {{ {body} }}""")


@pytest.mark.parametrize(
    "body",
    [
        "return (x / 65536) % 3;",
        "return x / 65536 % n;",
        "return (x >> 16) % 6;",
        "return static_cast<uint>(x / 0x10000u) % 3u;",
        "const int a = int(uint(x) / uint(65536)); return int(uint(a) % uint(3));",
        "const int a = x >> 16; const long b = long(a); return int(b % 5);",
        "const int a = floor_divide(x, 65536); return floor_remainder(a, 3);",
        "x >>= 16; x %= 3; return x;",
        "x /= 65536; x = x % 3; return x;",
    ],
)
def test_a_remainder_that_apple_miscompiles_is_refused(body):
    assert "quotient by 65536" in remainder_lint(body)


@pytest.mark.parametrize(
    "body",
    [
        "return unoptimized(x / 65536) % 3;",
        "const int a = int(uint(x) / uint(65536)); return int(uint(unoptimized(a)) % uint(3));",
        "volatile int a = x >> 16; return a % 3;",
        "return (x / 65536) % 4 + int(uint(x >> 16) % uint(8));",
        "return (x / 256) % 3 + (x >> 15) % 3 + (x >> 16 % 3);",
        "return x % 3 / 65536;",
        "int a = x / 65536; a = n; return a % 3;",
        "return v % 3;",
    ],
)
def test_its_near_misses_are_accepted(body):
    assert remainder_lint(body) == ""


def test_structs_are_copied_between_address_spaces_and_methods_pass_on_their_members():
    before = """struct Pair { float values[2]; };
    float first(thread const float* values) { return values[0]; }
    struct Reader {
      Reader(float x) thread : own{x, x} {}
      float get() const thread { return first(own); }
      float own[2];
    };
    float read(thread const Reader& reader) { return reader.get(); }"""
    body = """Pair pair = *reinterpret_cast<constant Pair*>(table);
      *reinterpret_cast<device Pair*>(out) = pair;
      *(threadgroup float2*)tile = *(constant float2*)table;
      out[0] = Reader(x).get() + read(Reader(x));"""
    assert lint(source(body, before)) == ""


def test_a_conditional_chooses_between_vectors_in_any_address_space():
    body = """float2 own = 1;
      own += x > 0 ? *(device float2*)out : x < 0 ? own : float2(0);
      bfloat chosen = x > 0 ? *(threadgroup bfloat*)tile : bfloat(0);
      x > 0 ? nothing() : nothing();"""
    assert lint(source(body, "void nothing() {}")) == ""


def test_a_library_is_not_held_to_the_rules_for_portability(device):
    text = "struct S { int get() { return 1; } }; kernel void main0() { S().get(); }"
    assert "address space" in lint(PRELUDE + text)
    assert device.pipeline(text) is not None


def test_every_library_is_linted_and_the_message_gives_the_line(device):
    with pytest.raises(MetalError, match=r"program_source:3:.*'double'"):
        device.library("#define WIDE \\\n double\nkernel void main0() { WIDE x; }")


@pytest.mark.usefixtures("compiler_for_programs")
def test_the_command_names_the_file_and_fails(tmp_path):
    good, bad = tmp_path / "good.metal", tmp_path / "bad.metal"
    good.write_text(source())
    bad.write_text("\nvoid f(float* p) {}")
    command = [NATIVE / "anodize_msl_lint", good]
    assert subprocess.run(command).returncode == 0
    result = subprocess.run([*command, bad], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith(f"{bad}:2: error")
