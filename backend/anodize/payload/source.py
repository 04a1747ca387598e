"""A kernel's source, put together as the runtime does before it compiles it."""

from collections.abc import Sequence

from anodize.payload import schema


def kernel_source(
    program: schema.ProgramT,
    kernel: schema.KernelT,
    numbers: Sequence[int],
    texts: Sequence[int] | None = None,
) -> str:
    """`numbers` are the values of the program's expressions. `texts` are its replacement's."""
    parts = kernel.source if texts is None else texts
    macros = [f"#define {_text(x.name)} {numbers[x.value]}\n" for x in kernel.macros or ()]
    return "".join([*macros, *(_text(program.texts[part]) for part in parts)])


def library_source(
    program: schema.ProgramT, kernel: schema.KernelT, numbers: Sequence[int]
) -> tuple[str, str]:
    """The source of the library that holds a kernel, and the kernel's name there."""
    if (own := kernel.sharing) is None:
        return kernel_source(program, kernel, numbers), _text(kernel.entry)
    members = [k for k in program.kernels if k.sharing and k.sharing.library == own.library]
    common = members[0].source[: -members[0].sharing.ownTexts]
    parts = [_text(program.texts[part]) for part in common]
    for member in members:
        names, suffix = [*member.sharing.names, member.entry], _text(member.sharing.suffix)
        macros = [(_text(macro.name), numbers[macro.value]) for macro in member.macros or ()]
        macros += [(_text(name), _text(name) + suffix) for name in names]
        parts += ["\n", *(f"#undef {n}\n#define {n} {x}\n" for n, x in macros), "#line 1\n"]
        parts += [_text(program.texts[part]) for part in member.source[-member.sharing.ownTexts :]]
    return "".join(parts), _text(kernel.entry) + _text(own.suffix)


def _text(text: str | bytes) -> str:
    """A program that was read from a file has bytes."""
    return text if isinstance(text, str) else text.decode()
