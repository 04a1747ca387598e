"""Decides which kernels are compiled together.

Each library costs a request to the system's compiler, and a reading of Metal's headers and ours.
So kernels that are made of the same files, and that the same calls run, share one. Those that
this leaves alone share one too, whichever calls run them, since their own texts are short.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from anodize.kernels.launch import KernelSource
from anodize.payload import schema

MOST_ALONE = 10  # a program with no more kernels than this compiles them side by side
# A library's source is compiled by one thread, so a larger one would leave the others idle.
MOST_IN_A_LIBRARY = 16


def share_libraries(
    kernels: Sequence[tuple[schema.KernelT, KernelSource, Hashable]],
) -> None:
    """Each kernel comes with its source, and with what tells the calls that run it."""
    if len(kernels) <= MOST_ALONE:
        return
    alike = Counter((calls, source.files) for _, source, calls in kernels)
    groups = defaultdict(list)
    for kernel, source, calls in kernels:
        is_alone = alike[calls, source.files] == 1
        groups[None if is_alone else calls, source.files].append((kernel, source))
    libraries = []
    for group in groups.values():
        count = -(-len(group) // MOST_IN_A_LIBRARY)
        libraries += [group[first::count] for first in range(count) if len(group) > 1]
    for number, members in enumerate(libraries):
        seen: Counter[str] = Counter()
        for kernel, source in members:
            # A name that follows from the text lets the simulator's cache know a kernel anywhere.
            digest = hashlib.sha256((source.operands + source.entry_point).encode()).hexdigest()[:8]
            seen[digest] += 1
            sharing = kernel.sharing = schema.SharingT()
            sharing.library, sharing.suffix = number, f"_{digest}_{seen[digest]}"
            sharing.ownTexts = len(kernel.source) - len(source.files)
            sharing.names = list(source.OWN_NAMES)
