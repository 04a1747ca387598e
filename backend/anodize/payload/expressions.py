"""Index expressions to the schema's flat list, and that list to numbers."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce

from anodize.ir import index as ix
from anodize.ir.index import Index
from anodize.payload import schema

_NAMES = {number: name for name, number in vars(schema.Operation).items() if name[0].isupper()}
_FUNCTIONS = ix.ARITHMETIC | {"Add": operator.add, "Multiply": operator.mul}
_OF_A_CALL = ("InputSize", "InputInteger", "InputElement", "Counter")

# A 64-bit integer in digits whose products are far from overflowing.
_BASE = 2**16
_DIGITS = 4


class _Entered(ix.Atom):
    """An entry of the table, which the algebra cannot look into."""

    on_host = True

    def __init__(self, number: int, low: int, high: int) -> None:
        self.number = number
        self.text = f"entry{number}"
        self.low = low
        self.high = high


class ExpressionTable:
    """Each distinct expression is entered once, after its operands."""

    def __init__(self, text: Callable[[str], int]) -> None:
        self.entries: list[schema.ExpressionT] = []
        self._numbers: dict[object, int] = {}
        self._text = text

    def add(self, index: Index) -> int:
        if isinstance(index, int):
            return self._entry("Constant", value=index)
        if index not in self._numbers:
            self._numbers[index] = self._fold("Add", [self._term(term) for term in index.terms])
        return self._numbers[index]

    def varying(self) -> set[int]:
        """The entries that may differ from one call to the next."""
        found: set[int] = set()
        for number, entry in enumerate(self.entries):
            name = _NAMES[entry.operation]
            if name in _OF_A_CALL or (name in _FUNCTIONS and found.intersection(_operands(entry))):
                found.add(number)
        return found

    def _term(self, term: ix.Term) -> int:
        monomial, scale = term
        factors = [self._atom(atom) for atom in monomial]
        return self._fold("Multiply", factors + [self.add(scale)] * (scale != 1 or not factors))

    def _atom(self, atom: ix.Atom) -> int:
        if isinstance(atom, _Entered):
            return atom.number
        if isinstance(atom, ix.Operation) and atom.name == "Wrap":
            return self._wrapped(*atom.operands)
        if isinstance(atom, ix.Operation):
            operands = list(atom.operands)
            if atom.name in ("FloorDivide", "Modulo"):
                # Only an empty tensor's size is a divisor of 0, and then nothing is computed.
                operands[1] = ix.maximum(operands[1], 1)
            return self._entry(atom.name, *map(self.add, operands))
        assert isinstance(atom, ix.Fact), f"the host does not know {atom.text}"
        subject = self._text(atom.subject) if isinstance(atom.subject, str) else atom.subject
        part = self.add(atom.part) if atom.operation == "InputElement" else atom.part
        return self._entry(atom.operation, subject, part)

    def _wrapped(self, index: Index) -> int:
        """The runtime's arithmetic never wraps, so this multiplies and adds digit by digit."""
        total: list[Index] = [0] * _DIGITS
        for monomial, scale in ix.terms_of(index):
            term = self._digits(ix.wrap(scale))
            for atom in monomial:
                factor = self._digits(ix.from_atom(atom))
                term = self._carried(
                    [sum(term[i] * factor[n - i] for i in range(n + 1)) for n in range(_DIGITS)]
                )
            total = [a + b for a, b in zip(total, term, strict=True)]
        *lower, top = self._carried(total)
        signed = self._entered((top + _BASE // 2) % _BASE - _BASE // 2)
        return self.add(sum(digit * _BASE**n for n, digit in enumerate([*lower, signed])))

    def _digits(self, index: Index) -> list[Index]:
        return [self._entered(index // _BASE**n % _BASE) for n in range(_DIGITS)]

    def _carried(self, columns: Sequence[Index]) -> list[Index]:
        digits = []
        carry: Index = 0
        for column in columns:
            digits.append(self._entered((column + carry) % _BASE))
            carry = self._entered((column + carry) // _BASE)
        return digits

    def _entered(self, index: Index) -> Index:
        return ix.from_atom(_Entered(self.add(index), ix.low(index), ix.high(index)))

    def _fold(self, operation: str, operands: Sequence[int]) -> int:
        return reduce(lambda left, right: self._entry(operation, left, right), operands)

    def _entry(self, operation: str, a: int = 0, b: int = 0, c: int = 0, value: int = 0) -> int:
        key = (operation, a, b, c, value)
        if key not in self._numbers:
            entry = schema.ExpressionT()
            entry.operation = getattr(schema.Operation, operation)
            entry.a, entry.b, entry.c, entry.value = a, b, c, value
            self._numbers[key] = len(self.entries)
            self.entries.append(entry)
        return self._numbers[key]


def evaluate(
    expressions: Sequence[schema.ExpressionT],
    fact: Callable[[str, int, int], int],
    context: int | None = None,
) -> list[int]:
    """What the runtime would compute, if `fact(operation, a, b)` described the call and device.

    It is the first call after a load with the option `context`.
    """
    values: list[int] = []
    for entry in expressions:
        name = _NAMES[entry.operation]
        if name == "Constant":
            values.append(entry.value)
        elif name == "Context":
            values.append(min(entry.a, context or entry.a))
        elif name == "Counter":
            values.append(0)
        elif name in _FUNCTIONS:
            values.append(_FUNCTIONS[name](*(values[operand] for operand in _operands(entry))))
        else:
            values.append(fact(name, entry.a, entry.b))
    return values


def _operands(entry: schema.ExpressionT) -> tuple[int, ...]:
    return (entry.a, entry.b, entry.c)[: 3 if entry.operation == schema.Operation.Select else 2]
