"""MSL to LLVM's IR, optimized in Apple's order.

Apple's front end optimizes with the loops still rolled, and the compiler on the device unrolls
them. An array that the first step comes to index by a variable then stays on the stack.
"""

import ctypes
import re
import subprocess
from pathlib import Path

from anodize import native
from benchmarks.metal import Kernel

HEADER = Path(__file__).with_name("agx_stdlib.h")
ENTRY = "anodize_entry"

_CLANG = """clang++-19 --target=nvptx64-nvidia-cuda -march=sm_80 -std=gnu++17 -O3 -nostdinc -w
    -fconvergent-functions -fno-exceptions -fno-rtti -fsigned-char -fno-strict-aliasing
    -fno-math-errno -ffp-contract=on -D__USES_THREAD_ELEMENTS=0
    -Xclang -disable-llvm-passes""".split()  # noqa: SIM905
# A loop that is partly unrolled would no longer show what one trip costs.
_OPT = """opt-19 -S -inline-threshold=100000 -unroll-threshold=2000 -unroll-runtime=false
    -unroll-allow-partial=false -vectorize-loops=false -vectorize-slp=false""".split()  # noqa: SIM905
_FIRST = f"-passes=internalize,default<O2> -internalize-public-api-list={ENTRY}"
# Mesa does not merge neighbouring accesses to threadgroup memory.
_SECOND = (
    "-passes=default<O3>,function(infer-address-spaces,instcombine<no-verify-fixpoint>,"
    "separate-const-offset-from-gep,early-cse,load-store-vectorizer,dce)"
)
_UNROLL = '!{!"llvm.loop.unroll.full"}'
_UNROLL_LATER = '!{!"llvm.loop.unroll.disable", i32 2}'


def precompile(folder: Path) -> None:
    for fast_math in (False, True):
        action = ["-x", "c++-header", "-fpch-instantiate-templates", HEADER]
        run([*_clang(fast_math), *action, "-o", _header(folder, fast_math)])


def optimized(kernel: Kernel, threads: tuple[int, int, int], folder: Path) -> str:
    """`folder` has been given to `precompile`."""
    sizes = [
        f"-D__{name}={n}" for name, n in zip(("WIDTH", "HEIGHT", "DEPTH"), threads, strict=True)
    ]
    header = _header(folder, kernel.fast_math)
    action = [*sizes, "-include-pch", header, "-x", "c++", "-S", "-emit-llvm", "-o", "-", "-"]
    code = run([*_clang(kernel.fast_math), *action], _translated(kernel))
    # The simulator's own records of a kernel's arguments.
    code = re.sub(r"(?m)^@llvm\.(compiler\.)?used = .*", "", code)
    # LLVM does not infer the address space of a volatile access.
    code = re.sub(r"(atomicrmw|atomic|cmpxchg(?: weak)?) volatile", r"\1", code)
    code = run([*_OPT, *_FIRST.split()], code.replace(_UNROLL, _UNROLL_LATER))
    return run([*_OPT, _SECOND], code.replace(_UNROLL_LATER, _UNROLL))


def stack_arrays(code: str) -> list[str]:
    """The types of the variables that stay in memory. A lone word is a `volatile`, on purpose."""
    types = re.findall(r"= alloca (.*), align", code)
    return [name for name in types if name not in ("i32", "i64")]


def threadgroup_bytes(code: str) -> int:
    return sum(map(int, re.findall(r"addrspace\(3\) global \[(\d+) x i8\]", code)))


def run(command: list, text: str = "") -> str:
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr[:2000]}")
    return done.stdout


def _clang(fast_math: bool) -> list[str]:
    return [*_CLANG, f"-I{native.DIRECTORY / 'msl'}", f"-D__USES_FAST_MATH={fast_math:d}"]


def _header(folder: Path, fast_math: bool) -> Path:
    return folder / f"stdlib{fast_math:d}.pch"


def _translated(kernel: Kernel) -> str:
    translate = ctypes.CDLL(str(native.DIRECTORY / "libanodize_simulator.so"))[
        "anodize_simulator_translate"
    ]
    translate.restype = ctypes.c_char_p
    constants = " ".join(f"{index} {value:d}" for index, value in kernel.constants)
    text = translate(kernel.source.encode(), kernel.entry.encode(), constants.encode()).decode()
    # The entry point's pointers are to device memory.
    head, _, entry = text.rpartition("__THREADS(")
    parameters, _, body = entry.partition(")")
    body = re.sub(r"\((__buffer\d+)\)", r"((void*)\1)", body)
    return (
        f"{head}__THREADS({parameters.replace('void*', '__GLOBAL void*')}){body}" if head else text
    )
