import pickle

import pytest

from drm.errors import FormulaError
from drm.formula import Bar, Call, Literal, Name, Operation, Terms, bars_of, expand, names, parse


def bracketed(expr):
    if not isinstance(expr, Operation):
        return str(expr)
    parts = [bracketed(operand) for operand in expr.operands]
    return f"[{expr.op}{parts[0]}]" if len(parts) == 1 else f"[{expr.op.join(parts)}]"


@pytest.mark.parametrize(
    ("text", "tree"),
    [
        ("-x^2", "[-[x^2]]"),
        ("-x**2", "[-[x^2]]"),
        ("a^b^c", "[a^[b^c]]"),
        ("a^-b*c", "[[a^[-b]]*c]"),
        ("-1:3", "[[-1]:3]"),
        ("a - b - c + d + e", "[[[a-b]-c]+d+e]"),
        ("a*b %in% c:d", "[a*[b%in%[c:d]]]"),
        ("!a > b & c | d", "[[[![a>b]]&c]|d]"),
        ("1 + x | p | id", "[[[1+x]|p]|id]"),
        ("mu1 = y ~ x", "[mu1=[y~x]]"),
        ("sigma1 = ~ x + z", "[sigma1=[~[x+z]]]"),
        ("sigma = 0", "[sigma=0]"),
    ],
)
def test_precedence_is_that_of_r(text, tree):
    assert bracketed(parse(text)) == tree


@pytest.mark.parametrize(
    ("text", "deparsed"),
    [
        ("poly(x,2L)", "poly(x, 2)"),
        ("I(x ** 2/1e3+.5+1e5+2.)", "I(x^2/1000 + 0.5 + 1e+05 + 2)"),
        ("sd(g,level='phylogenetic')~z", 'sd(g, level = "phylogenetic") ~ z'),
        ("sd(g, level = “group”) ∼ z − 1", 'sd(g, level = "group") ~ z - 1'),
        ("f(\"O'Neil\", 'a\\'b', `it’s`)", 'f("O\'Neil", "a\'b", `it’s`)'),
        (
            "latent(0+trait||site,lv=~x,unique=True,rho=None)",
            "latent(0 + trait || site, lv = ~x, unique = TRUE, rho = NULL)",
        ),
        ("`body mass`+`x`+_a+.b+été+class\n+`TRUE`", "`body mass` + x + _a + .b + été + class + `TRUE`"),
        ("splines::ns(np.log(x))", "ns(log(x))"),
    ],
)
def test_expressions_print_as_r_deparses_them(text, deparsed):
    assert str(parse(text)) == deparsed
    assert parse(deparsed) == parse(text)


def test_nodes_are_plain_values():
    assert parse("f(x, d = 2)") == Call("f", (Name("x"),), (("d", Literal(2)),))
    assert parse("TRUE") != parse("1")
    assert names(parse("y ~ log(x) + f(x, k = z)")) == ("y", "x", "z")


def test_long_formulas_are_within_the_limits():
    many = [f"species_{i}" for i in range(3000)]
    expr = parse(f"traits({', '.join(many)}) ~ {' + '.join(many)}")
    assert len(expand(expr.operands[1]).fixed) == 3000
    assert pickle.loads(pickle.dumps(expr)) == parse(str(expr))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" ", "empty"),
        (None, "is a string"),
        ("y ~ x z", "character 7. 'z' is left over"),
        ("y ~ x) + z", "closes no bracket"),
        ("y ~ (x + z", "never closed"),
        ("y ~ `x", "never closed"),
        ("y ~ x +", "missing at the end"),
        ("y ~ x ~ z", "one '~'"),
        ("y ~ x, sigma ~ z", "one by one"),
        ("y ~ d$x", "name alone"),
        ("y ~ x[1]", "cannot index"),
        ("y ~ I(x<-1)", "leave a space"),
        ("y ~ I(0 < x < 1)", "do not chain"),
        ("y ~ a::b", "a:b"),
        ("y ~ f(a = 1, a = 2)", "twice"),
        ("y ~ I(1e999)", "too large"),
        pytest.param("(" * 5000 + "x" + ")" * 5000, "nests more than", id="brackets"),
        pytest.param("x" + " - x" * 5000, "nests more than", id="chain"),
        pytest.param("x" * 300_000, "limit is 200,000", id="length"),
    ],
)
def test_unreadable_text_is_explained(text, message):
    with pytest.raises(FormulaError, match=message):
        parse(text)


def test_a_right_side_is_sorted_into_its_parts():
    terms = expand(parse("1 + z:x + x + offset(log(n)) + offset(u, v) + (0 + x || g) + phylo(1 | sp)"), ["phylo"])
    x, z, g = map(Name, "xzg")
    assert terms == Terms(
        explicit_intercept=True,
        fixed=((x,), (z, x)),
        offsets=(parse("log(n)"), parse("offset(u, v)")),
        bars=(Bar(Terms(intercept=False, fixed=((x,),)), (g,), None, correlated=False),),
        specials=(parse("phylo(1 | sp)"),),
    )
    assert terms.variables == (x, z, *terms.offsets)
    assert not expand(x).explicit_intercept
    assert Terms(fixed=((x, z), (z, x), (x, x))).fixed == ((x,), (x, z))


def test_bars_nest_and_keep_their_label():
    a, b, c = map(Name, "abc")
    bars = bars_of(parse("x - 1 | p | a/b/c"))
    assert [bar.group for bar in bars] == [(a,), (a, b), (a, b, c)]
    assert {(bar.label, bar.correlated, bar.terms.intercept) for bar in bars} == {("p", True, False)}
    assert bars_of(parse("(1 | 2 | a:b)"))[0].label == "2"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x + 1 | g", "needs brackets"),
        ("x^2", r"I\(x\^2\)"),
        ("(a + b)^0.5", "whole number"),
        ("x/2", "inside I"),
        ("1:x", "no variable"),
        ("x - z", "removes nothing"),
        ("z + x > 0", "inside I"),
        ("'x'", "without quotes"),
        ("TRUE", "cannot be a term"),
        (".", "Name each predictor"),
        ("a:offset(z)", "term of its own"),
        ("x - offset(z)", "term of its own"),
        ("x * (1 | g)", "term of its own"),
        ("x:phylo(1 | g)", "term of its own"),
        ("phlyo(1 | g)", "Did you mean 'phylo'"),
        ("s(x)", "spline"),
        ("(0 | g)", "no effects"),
        ("(x | 1)", "must be a column"),
        ("(1 | p || g)", "Cannot read the bars"),
        ("(1 + (1 | a) | g)", "another bar"),
        pytest.param(f"({' + '.join(f'x{i}' for i in range(40))})^40", "too many terms", id="power"),
        pytest.param(" * ".join(f"x{i}" for i in range(40)), "too many terms", id="product"),
    ],
)
def test_terms_that_r_would_misread_are_refused(text, message):
    with pytest.raises(FormulaError, match=message):
        expand(parse(text), ["phylo"])
