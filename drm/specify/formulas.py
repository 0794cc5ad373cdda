"""A model's formulas, and which part of the model each is about."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from drm.errors import FormulaError, suggestion
from drm.families import Family
from drm.formula import Call, Expr, Literal, Name, Operation, names, parse

LEVEL_MODELS = ("sd", "sd1", "sd2", "sd_phylo", "sd_phylo1", "sd_phylo2", "corpair")
DISPERSIONS = ("phi", "shape", "disp", "theta", "scale")  # as other packages call them
OVERDISPERSED = {"poisson": "nbinom2", "binomial": "beta_binomial"}


class Statement(NamedTuple):
    """`name = left ~ right`, where the name or the left side may be absent; or `name = number`."""

    name: str | None
    left: Expr | None
    right: Expr | float

    def __str__(self) -> str:
        if isinstance(self.right, float):
            return f"{self.name} = {repr(self.right).removesuffix('.0')}"
        return f"{f'{self.name} = ' if self.name else ''}{f'{self.left} ' if self.left else ''}~ {self.right}"

    @property
    def subject(self) -> str | None:
        """The dpar that it would describe."""
        return self.name or (self.left.name if isinstance(self.left, Name) else None)


@dataclass(frozen=True)
class Formulas:
    """The formulas of one model. Build it with `bf`."""

    statements: tuple[Statement, ...]

    def __repr__(self) -> str:
        return f"bf({', '.join(map(repr, self.texts))})"

    @property
    def texts(self) -> list[str]:
        return [str(statement) for statement in self.statements]

    @property
    def names(self) -> list[str]:
        """Every column or object that is mentioned."""
        sides = [side for s in self.statements for side in (s.left, s.right) if not isinstance(side, float | None)]
        return list(dict.fromkeys(name for side in sides for name in names(side)))

    @property
    def subjects(self) -> list[str]:
        """The dpars that may have formulas. An unnamed first formula is the response's."""
        return [s.subject for at, s in enumerate(self.statements) if s.subject and (at or s.name)]

    @property
    def has_two_responses(self) -> bool:
        return any(s.name in ("mu1", "mu2") or _is_call(s.left, "mvbind") for s in self.statements)


def bf(*formulas: "str | Formulas", **named: str | float) -> Formulas:
    """Collect the formulas of one model: the response's, and one for any other parameter.

    >>> bf("growth ~ temperature + (1 | population)", sigma="~ temperature")
    bf('growth ~ temperature + (1 | population)', 'sigma = ~ temperature')
    """
    statements = [statement for formula in formulas for statement in _statements(formula)]
    statements += [_statement(_parsed(value), name) for name, value in named.items()]
    if not statements:
        raise FormulaError("bf() needs a formula, such as bf('y ~ x').")
    return Formulas(tuple(statements))


def _statements(formula: "str | Formulas | Sequence[str]") -> Iterator[Statement]:
    if isinstance(formula, Formulas):
        yield from formula.statements
    elif isinstance(formula, list | tuple):
        yield from bf(*formula).statements
    elif not isinstance(formula, str):
        raise FormulaError(
            f"A formula is text, such as 'y ~ x', not {type(formula).__name__}. It comes before the data."
        )
    elif isinstance(expr := parse(formula), Call) and expr.name in ("bf", "drm_formula", "brmsformula"):
        yield from (_statement(argument) for argument in expr.args)
        yield from (_statement(argument, name) for name, argument in expr.kwargs)
    else:
        yield _statement(expr)


def _parsed(value: object) -> Expr:
    return parse(value if isinstance(value, str) else str(value))


def _statement(expr: Expr, name: str | None = None) -> Statement:
    match expr:
        case Operation("=", (Name(key), value)) if name is None:
            return _statement(value, key)
        case Operation("~", (left, right)):
            return Statement(name, None if name and left == Name(name) else left, right)
        case Operation("~", (right,)) if name:
            return Statement(name, None, right)
        case Operation("~", (right,)):
            raise FormulaError(
                f"'~ {right}' has no left side. Write 'y ~ {right}', or name a parameter: 'sigma ~ ...'."
            )
        case Literal(int(number) | float(number)) if name and not expr.logical:
            return Statement(name, None, float(number))
        case Operation("-", (Literal(int(number) | float(number)),)) if name:
            return Statement(name, None, -float(number))
    raise FormulaError(f"'{expr}' is not a formula, as it has no '~'. Write it like 'y ~ x' or 'sigma ~ x'.")


def _is_call(expr: Expr | None, *functions: str) -> bool:
    return isinstance(expr, Call) and expr.name in functions


class Roles(NamedTuple):
    """Formulas sorted by what they describe."""

    responses: tuple[Expr, ...]
    predictors: dict[str, Expr]  # a right side for each estimated dpar
    constants: dict[str, float]  # dpars fixed at a natural value
    level_models: tuple[tuple[Call, Expr], ...]


def response_formulas(formulas: Formulas, family: Family) -> tuple[list[Statement], list[Statement]]:
    """One statement for each response, in order, and the statements that are left."""
    keys = ["mu"] if family.responses == 1 else ["mu1", "mu2"]
    found: dict[str, Statement] = {}
    rest = []
    for at, statement in enumerate(formulas.statements):
        name, left, right = statement
        if left is None or _is_call(left, *LEVEL_MODELS):
            rest.append(statement)
        elif name is not None and (name not in keys or name in found):
            problem = "is given twice" if name in found else f"is not a response of the {family.name} family"
            raise FormulaError(f"In '{statement}', '{name}' {problem}. For a parameter write '{name} ~ {right}'.")
        elif name is not None:
            found[name] = statement
        elif (free := [key for key in keys if key not in found]) and not (at and statement.subject in family.dpars):
            sides = left.args if isinstance(left, Call) and left.name == "mvbind" else (left,)
            if len(sides) > len(free) or not sides:
                raise FormulaError(
                    f"'{left}' has {len(sides)} responses, but the {family.name} family takes {len(keys)}. "
                    "For more than two, use gllvm.fit with traits(...)."
                )
            found |= {key: Statement(key, side, right) for key, side in zip(free, sides)}
        else:
            rest.append(statement)
    if missing := [key for key in keys if key not in found]:
        raise FormulaError(f"The {family.name} family needs a response for {missing[0]}, as in '{missing[0]} = y ~ x'.")
    return [found[key] for key in keys], rest


def assign_roles(responses: list[Statement], rest: list[Statement], families: Sequence[Family]) -> Roles:
    """Give every dpar of the families a right side, which is `1` where none was written."""
    dpars = list(dict.fromkeys(dpar for family in families for dpar in family.dpars))
    sides: dict[str, Expr | float] = {}
    for family in families:
        for at, location in enumerate(family.locations):
            sides[location] = responses[at if family.responses > 1 else 0].right
    # A response with several locations, such as a multinomial, may have a formula of its own for any of them.
    written = {statement.name for statement in responses}
    level_models = []
    for statement in rest:
        dpar = statement.subject
        if isinstance(statement.left, Call) and statement.left.name in LEVEL_MODELS:
            assert not isinstance(statement.right, float)
            level_models.append((statement.left, statement.right))
        elif dpar is None or dpar not in dpars:
            family_names = " or ".join(dict.fromkeys(family.name for family in families))
            name = dpar or statement.left
            advice = f"{suggestion(name, dpars)} For a second response, write 'mu1 = ...' and 'mu2 = ...'."
            if dpar in DISPERSIONS and "sigma" in dpars:
                advice = "Every dispersion here is called 'sigma', and a larger one means more spread."
            elif dpar in (*DISPERSIONS, "sigma") and family_names in OVERDISPERSED:
                advice = f"For a dispersion, use family='{OVERDISPERSED[family_names]}' with 'sigma ~ ...'."
            raise FormulaError(f"In '{statement}', '{name}' is not a parameter of the {family_names} family. {advice}")
        elif dpar in written:
            raise FormulaError(f"There are two formulas for {dpar}. Put all its terms in one.")
        else:
            written.add(dpar)
            sides[dpar] = statement.right
    ordered = {dpar: sides.get(dpar, Literal(1)) for dpar in dpars}
    return Roles(
        tuple(statement.left for statement in responses if statement.left),
        {dpar: side for dpar, side in ordered.items() if not isinstance(side, float)},
        {dpar: side for dpar, side in ordered.items() if isinstance(side, float)},
        tuple(level_models),
    )
