"""Rearranges constants at export."""

import numpy as np

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir.dtypes import DType
from anodize.ir.index import Index
from anodize.ir.values import Constant, Map, Value, axes

_FUNCTIONS = {
    "FloorDivide": np.floor_divide,
    "Modulo": np.mod,
    "Minimum": np.minimum,
    "Maximum": np.maximum,
    "Less": np.less,
    "Equal": np.equal,
    "Select": np.where,
}


def tabulate(index: Index, grids: dict[ix.Atom, np.ndarray]) -> np.ndarray:
    """`index` for the given values of its variables, which are broadcast together."""

    def atom_values(atom: ix.Atom) -> np.ndarray:
        if not isinstance(atom, ix.Operation):
            return grids[atom]
        operands = (tabulate(operand, grids) for operand in atom.operands)
        return np.asarray(_FUNCTIONS[atom.name](*operands))  # type: ignore[operator]

    total = np.zeros((), np.int64)
    for monomial, scale in ix.terms_of(index):
        term = np.int64(scale)
        for atom in monomial:
            term = term * atom_values(atom)
        total = total + term
    return total


def precomputed(view: Value) -> Value:
    """A static view of a constant, padded with zeros or not, as a constant. Others stay lazy."""
    shape = [size for size in view.shape if isinstance(size, int)]
    if not isinstance(view, Map) or len(shape) < len(view.shape):
        return view
    at = axes(shape)
    element = view.definition(at)
    inside: Index = 1
    if isinstance(element, sc.Branch) and element.operands[1] is sc.literal(0, DType.float32):
        inside, element = element.indices[0], element.operands[0]
    if not isinstance(element, sc.Load) or not isinstance(source := element.value, Constant):
        return view
    if source.dtype is not view.dtype or not all(map(is_static, (inside, *element.indices))):
        return view

    ranges = np.indices(shape, sparse=True)
    grids = {atom: grid for i, grid in zip(at, ranges, strict=True) for atom in ix.atoms_of(i)}
    places = zip(element.indices, source.data.shape, strict=True)
    data = source.data[tuple(tabulate(index, grids).clip(0, size - 1) for index, size in places)]
    data = np.where(tabulate(inside, grids), data, data.dtype.type(0))
    return Constant(np.broadcast_to(data, shape).copy(), view.dtype, source.buffer.file)


def is_static(index: Index) -> bool:
    """Whether `tabulate` can work it out from its variables alone."""
    return all(
        all(map(is_static, atom.operands))
        if isinstance(atom, ix.Operation)
        else isinstance(atom, ix.Variable)
        for atom in ix.atoms_of(index)
    )
