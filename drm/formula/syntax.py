"""Formula text to expressions: formulae's scanner and parser, taught R's tokens and precedence."""

import math
import re
import unicodedata
from functools import lru_cache
from typing import NoReturn

from formulae.parser import Parser
from formulae.scanner import Scanner

from drm.errors import FormulaError
from drm.formula.expressions import IDENTIFIER, KEYWORDS, Call, Expr, Literal, Name, Operation, children

MAX_LENGTH = 200_000  # characters
MAX_DEPTH = 64  # brackets, calls and operators inside one another; a sum of any length counts once

# How tightly each operator binds, as in R's ?Syntax.
_INFIX = {
    "~": 1,
    "|": 2,
    "||": 2,
    "&": 3,
    "+": 6,
    "-": 6,
    "*": 7,
    "/": 7,
    "%in%": 8,
    "%%": 8,
    "%/%": 8,
    ":": 9,
    "^": 11,
}
_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_INFIX |= dict.fromkeys(_COMPARISONS, 5)
_PREFIX = {"~": 1, "!": 4, "+": 10, "-": 10}

# Word processors and web pages change these when a formula is pasted.
_TYPOGRAPHY = str.maketrans("“”„‘’−–∼˜", '"""\'\'--~~')
_CLOSING = {'"': '"', "'": "'", "`": "`", "“": "”", "„": "“", "‘": "’"}
_NUMBER = re.compile(r"((?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)L?")
_OPERATOR = re.compile(r"%in%|%/%|%%|\|\||\*\*|::|[<>=!]=|<(?!-)|[-+*/^:|&!~=>(),]")
_MODULE = re.compile(r"^(?:(?:np|numpy|math)\.)+")
_ADVICE = {
    "$": "Write the column's name alone, without the data frame's",
    "[": "A formula cannot index: make that a column of the data, or an object of `env`",
    "{": "Write arithmetic inside I()",
    "%": "The operators of this kind are %in%, %% and %/%",
    "<": "To compare with a negative number, leave a space: x < -1",
}


@lru_cache(maxsize=512)
def _parse(text: str) -> Expr:
    return _Parser(text).parse()


def parse(text: str) -> Expr:
    """Read a formula, or any part of one. Whatever the text, the result is an expression or a FormulaError."""
    if not isinstance(text, str):
        raise FormulaError(f'A formula is a string such as "y ~ x", not a {type(text).__name__}.')
    if not text.strip():
        raise FormulaError('The formula is empty. Write one such as "y ~ x".')
    if len(text) > MAX_LENGTH:
        raise FormulaError(
            f"The formula has {len(text):,} characters, and the limit is {MAX_LENGTH:,}. "
            "Pass a long list of responses through `env`, as traits(all_of(names))."
        )
    return _parse(unicodedata.normalize("NFC", text))


def _refuse(text: str, at: int, problem: str) -> NoReturn:
    start = max(at - 50, 0)
    excerpt = re.sub(r"\s", " ", text[start : at + 30])
    raise FormulaError(
        f"Cannot read the formula at character {at + 1}. {problem}.\n  {excerpt}\n  {' ' * (at - start)}^"
    )


class _Scanner(Scanner):
    """An operator's kind is its own spelling. `starts` keeps each token's place, for messages."""

    current: int

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.plain = text.translate(_TYPOGRAPHY)
        self.starts: list[int] = []

    def emit(self, end: int, kind: str, value: object = None) -> None:
        self.current = end
        self.starts.append(self.start)
        self.add_token(kind, value)

    def scan_token(self) -> None:
        char = self.peek()
        if char.isspace() or char in "\ufeff\u200b":
            self.advance()
        elif char in _CLOSING:
            self.quoted()
        elif found := _NUMBER.match(self.plain, self.start):
            number = float(found[1])
            if math.isinf(number):
                _refuse(self.code, self.start, "This number is too large")
            self.emit(found.end(), "LITERAL", int(number) if number.is_integer() and number < 2**53 else number)
        elif found := IDENTIFIER.match(self.plain, self.start):
            self.emit(found.end(), "LITERAL" if found[0] in KEYWORDS else "NAME", KEYWORDS.get(found[0], found[0]))
        elif found := _OPERATOR.match(self.plain, self.start):
            self.emit(found.end(), "^" if found[0] == "**" else found[0])
        else:
            advice = _ADVICE.get(char, "If it is part of a column's name, put the name in `backticks`")
            _refuse(self.code, self.start, f"{char!r} has no meaning here. {advice}")

    def quoted(self) -> None:
        opening, content = self.advance(), []
        closing = (_CLOSING[opening], opening.translate(_TYPOGRAPHY))
        while self.peek() not in closing:
            if self.at_end():
                _refuse(self.code, self.start, f"This {opening} is never closed")
            char = self.advance()
            escapes = char == "\\" and opening != "`" and self.peek() in ("\\", '"', "'")
            content.append(self.advance() if escapes else char)
        self.emit(self.current + 1, "NAME" if opening == "`" else "LITERAL", "".join(content))


class _Parser(Parser):
    """Precedence climbing over formulae's token stream."""

    current: int

    def __init__(self, text: str) -> None:
        scanner = _Scanner(text)
        super().__init__(scanner.scan(add_intercept=False))
        self.text, self.starts, self.depth = text, [*scanner.starts, len(text)], 0

    def refuse(self, problem: str) -> NoReturn:
        _refuse(self.text, self.starts[self.current], problem)

    def too_deep(self) -> NoReturn:
        self.refuse(f"It nests more than {MAX_DEPTH} deep. Compute part of it as a column of the data")

    def parse(self) -> Expr:
        key = self.keyword()
        expr = self.expression() if key is None else Operation("=", (Name(key), self.expression()))
        if not self.at_end():
            self.leftover()
        # Chains such as a - b - c deepen the tree without deepening the parser.
        layer = [expr]
        for _ in range(MAX_DEPTH):
            layer = [child for node in layer for child in children(node)]
        if layer:
            self.too_deep()
        return expr

    def leftover(self) -> NoReturn:
        token = self.peek()
        problems = {
            "EOF": "A bracket is never closed: add ')'",
            ")": "This ')' closes no bracket",
            ",": "A comma only separates a function's arguments. Join terms with '+', and pass formulas one by one",
            "=": "'=' only follows the name of an argument or a parameter. Write '~' for a model, or '==' to compare",
        }
        otherwise = f"'{token.lexeme}' is left over. Join terms with '+', and put a name with spaces in `backticks`"
        self.refuse(problems.get(token.kind, otherwise))

    def close(self) -> None:
        if not self.match(")"):
            self.leftover()

    def keyword(self) -> str | None:
        """Consume `name =` if that comes next."""
        key = self.peek().literal
        if not isinstance(key, str) or self.tokens[self.current + 1].kind != "=":
            return None
        self.current += 2
        return key

    def expression(self, floor: int = 0) -> Expr:
        """The longest expression whose operators all bind more tightly than `floor`."""
        self.depth += 1
        if self.depth > MAX_DEPTH:
            self.too_deep()
        left = self.primary()
        while _INFIX.get(op := self.peek().kind, 0) > floor:
            if op == "~" and isinstance(left, Operation) and left.op == "~":
                self.refuse("A formula has one '~'. Pass each formula as a string of its own")
            if op in _COMPARISONS and isinstance(left, Operation) and left.op in _COMPARISONS:
                self.refuse("Comparisons do not chain. Write a < x & x < b")
            self.advance()
            operands = [left, self.expression(_INFIX[op] - (op == "^"))]  # a^b^c is a^(b^c)
            while op == "+" and self.match("+"):
                operands.append(self.expression(_INFIX[op]))
            left = Operation(op, tuple(operands))
        self.depth -= 1
        return left

    def primary(self) -> Expr:
        token = self.peek()
        if token.kind in _PREFIX:
            self.advance()
            return Operation(token.kind, (self.expression(_PREFIX[token.kind]),))
        if self.match("LITERAL"):
            return Literal(token.literal)
        if self.match("("):
            inner = self.expression()
            self.close()
            return Operation("(", (inner,))
        if not self.match("NAME"):
            where = "at the end" if self.at_end() else f"before '{token.lexeme}'"
            self.refuse(f"A name, a number or a bracket is missing {where}")
        if self.match("::"):  # the package adds nothing: functions come from one fixed table
            token = self.peek()
            if not (self.match("NAME") and self.check("(")):
                self.refuse("'::' must be followed by a function, as in splines::ns(x, 3). An interaction is a:b")
        return self.arguments(_MODULE.sub("", token.literal)) if self.match("(") else Name(token.literal)

    def arguments(self, function: str) -> Call:
        args: list[Expr] = []
        kwargs: dict[str, Expr] = {}
        more = not self.check(")")
        while more:
            key = self.keyword()
            if key is None:
                args.append(self.expression())
            elif key in kwargs:
                self.refuse(f"{function}() is given '{key}' twice. Keep one")
            else:
                kwargs[key] = self.expression()
            more = self.match(",")
        self.close()
        return Call(function, tuple(args), tuple(kwargs.items()))
