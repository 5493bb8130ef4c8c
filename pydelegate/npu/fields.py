"""Registers as named bit fields."""

from typing import TYPE_CHECKING, ClassVar, NamedTuple


class FieldOverflowError(ValueError):
    """A value does not fit its register field."""


class Field(NamedTuple):
    low: int
    mask: int
    minimum: int
    maximum: int

    def read(self, value: int) -> int:
        raw = (value >> self.low) & self.mask
        return raw - self.mask - 1 if raw > self.maximum else raw


def bits(low: int, high: int | None = None) -> Field:
    mask = (2 << ((low if high is None else high) - low)) - 1
    return Field(low, mask, 0, mask)


def signed(low: int, high: int) -> Field:
    mask = (2 << (high - low)) - 1
    return Field(low, mask, -(mask >> 1) - 1, mask >> 1)


class Fields:
    """One register's value, with each field as an attribute."""

    def __init__(self, values: dict[str, int]) -> None:
        self.__dict__ = values

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> int: ...


class Register:
    name: str
    target: int

    def __init__(self, address: int, /, **fields: Field) -> None:
        self.address = address
        self.fields = fields
        self.defined_bits = sum(field.mask << field.low for field in fields.values())

    def __repr__(self) -> str:
        return self.name

    def pack(self, **values: int) -> int:
        """Return the register's value with these fields set and the others zero. Nothing is ever truncated."""
        packed = 0
        for name, value in values.items():
            low, mask, minimum, maximum = self.fields[name]
            if not minimum <= value <= maximum:
                raise FieldOverflowError(f"{value} does not fit {self.name}.{name}, which holds {minimum} to {maximum}")
            packed |= (int(value) & mask) << low
        return packed

    def unpack(self, value: int) -> Fields:
        return Fields({name: field.read(value) for name, field in self.fields.items()})


class Block:
    """A hardware unit. `target` is the top 16 bits of the commands that write its registers."""

    target: ClassVar[int]
    registers: ClassVar[tuple[Register, ...]]

    def __init_subclass__(cls, target: int) -> None:
        named = {name: value for name, value in vars(cls).items() if isinstance(value, Register)}
        for name, register in named.items():
            register.name = f"{cls.__name__}.{name}"
            register.target = target
        cls.target = target
        cls.registers = tuple(named.values())


class RegisterMap:
    """All the registers of one chip."""

    def __init__(self, blocks: tuple[type[Block], ...]) -> None:
        self.by_address = {register.address: register for block in blocks for register in block.registers}
        self.by_name = {register.name: register for register in self.by_address.values()}
