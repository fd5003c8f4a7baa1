"""The C++ for each step of a tape, and for its derivatives."""

from typing import NamedTuple


class Primitive(NamedTuple):
    """Templates of the operands {0}, {1} and {2}, the result {y}, its {kind} and gradient {g}."""

    value: str
    #: What each operand's gradient gains; "" or no entry where it gains nothing.
    derivatives: tuple[str, ...] = ()
    #: Whether the result is one of the operands, so that the others' gradients are exactly 0.
    selects: bool = False


def _smooth(value: str, *derivatives: str) -> Primitive:
    return Primitive(value, derivatives)


def _selection(value: str, *derivatives: str) -> Primitive:
    return Primitive(value, derivatives, selects=True)


def _if(condition: str) -> str:
    return condition + " ? {g} : Real(0)"


def _halved_at_ties(loses: str) -> str:
    return "{0} == {1} ? Real(0.5) * {g} : " + loses + " ? Real(0) : {g}"


_SIGN = "{kind}(({0} > 0) - ({0} < 0))"
_SIGNS_DIFFER = "(({0} != 0) & (({0} < 0) != ({1} < 0)))"
_SHIFT_FITS = "(({1} >= 0) & ({1} < 8 * int(sizeof({kind}))))"
_SINH = "(Real(0.5) * (expm1({0}) - expm1(-{0})))"
_COSH = "(Real(0.5) * (exp({0}) + exp(-{0})))"

PRIMITIVES = {
    "cast": Primitive("{kind}({0})"),
    "detach": Primitive("{0}"),
    # Arithmetic
    "add": _smooth("{0} + {1}", "{g}", "{g}"),
    "sub": _smooth("{0} - {1}", "{g}", "-{g}"),
    "neg": _smooth("-{0}", "-{g}"),
    "mul": _smooth("{0} * {1}", "{g} * {1}", "{g} * {0}"),
    "div": _smooth("divide({0}, {1})", "{g} / {1}", "-{g} * {y} / {1}"),
    "reciprocal": _smooth("divide(Real(1), {0})", "-{g} * {y} * {y}"),
    "abs": _smooth("abs({0})", "{g} * " + _SIGN),
    "sign": Primitive(_SIGN),
    "pow": _smooth(
        "pow({0}, {1})",
        "{1} == 0 ? Real(0) : {g} * {1} * pow({0}, {1} - Real(1))",
        "(({0} == 0) & ({1} >= 0)) ? Real(0) : {g} * {y} * log({0})",
    ),
    # Rounding and remainders
    "floor": Primitive("floor({0})"),
    "ceil": Primitive("ceil({0})"),
    "trunc": Primitive("trunc({0})"),
    "round": Primitive("rint({0})"),
    "floor_div": Primitive("floor_div({0}, {1})"),
    "floor_mod": Primitive("floor_mod({0}, {1})"),
    "integer_fmod": Primitive(_SIGN + " * floor_mod(abs({0}), abs({1}))"),
    "fmod": _smooth("fmod({0}, {1})", "{g}", "-{g} * rint(({0} - {y}) / {1})"),
    "toward_divisor": _smooth(_SIGNS_DIFFER + " ? {0} + {1} : {0}", "{g}", _if(_SIGNS_DIFFER)),
    # Functions of one real number
    "exp": _smooth("exp({0})", "{g} * {y}"),
    "exp2": _smooth("exp2({0})", "{g} * {y} * Real(0.6931471805599453)"),
    "expm1": _smooth("expm1({0})", "{g} * ({y} + Real(1))"),
    "log": _smooth("log({0})", "{g} / {0}"),
    "log2": _smooth("log2({0})", "{g} * Real(1.4426950408889634) / {0}"),
    "log10": _smooth(
        "log2({0}) * Real(0.3010299956639812)", "{g} * Real(0.4342944819032518) / {0}"
    ),
    "log1p": _smooth("log1p({0})", "{g} / ({0} + Real(1))"),
    "sqrt": _smooth("sqrt({0})", "Real(0.5) * {g} / {y}"),
    "rsqrt": _smooth("divide(Real(1), sqrt({0}))", "Real(-0.5) * {g} * {y} * {y} * {y}"),
    "sin": _smooth("sin({0})", "{g} * cos({0})"),
    "cos": _smooth("cos({0})", "-{g} * sin({0})"),
    "tan": _smooth("sin({0}) / cos({0})", "{g} * (Real(1) + {y} * {y})"),
    "sinh": _smooth(_SINH, "{g} * " + _COSH),
    "cosh": _smooth(_COSH, "{g} * " + _SINH),
    "tanh": _smooth("tanh({0})", "{g} * (Real(1) - {y} * {y})"),
    "erf": _smooth("erf({0})", "{g} * Real(1.1283791670955126) * exp(-{0} * {0})"),
    "sigmoid": _smooth("Real(1) / (Real(1) + exp(-{0}))", "{g} * {y} * (Real(1) - {y})"),
    "log_sigmoid": _smooth(
        "min({0}, Real(0)) - log1p(exp(-abs({0})))", "{g} / (Real(1) + exp({0}))"
    ),
    # Selections
    "where": _selection("{0} ? {1} : {2}", "", _if("{0}"), _if("!{0}")),
    "minimum": _selection(
        "min({0}, {1})", _halved_at_ties("{0} > {1}"), _halved_at_ties("{0} < {1}")
    ),
    "maximum": _selection(
        "max({0}, {1})", _halved_at_ties("{0} < {1}"), _halved_at_ties("{0} > {1}")
    ),
    "clamp_min": _selection("max({0}, {1})", _if("{0} >= {1}"), _if("{0} < {1}")),
    "clamp_max": _selection("min({0}, {1})", _if("{0} <= {1}"), _if("{0} > {1}")),
    "relu": _selection("max({0}, {kind}(0))", _if("{0} > 0")),
    # Comparisons
    "eq": Primitive("{0} == {1}"),
    "ne": Primitive("{0} != {1}"),
    "lt": Primitive("{0} < {1}"),
    "le": Primitive("{0} <= {1}"),
    "gt": Primitive("{0} > {1}"),
    "ge": Primitive("{0} >= {1}"),
    "isnan": Primitive("{0} != {0}"),
    "isinf": Primitive("abs({0}) == infinity"),
    "isfinite": Primitive("abs({0}) < infinity"),
    # Bits. C++ leaves a shift by too many undefined, and PyTorch shifts every bit out.
    "and": Primitive("{0} & {1}"),
    "or": Primitive("{0} | {1}"),
    "xor": Primitive("{0} ^ {1}"),
    "not": Primitive("!{0}"),
    "invert": Primitive("~{0}"),
    "shift_left": Primitive(_SHIFT_FITS + " ? {0} << {1} : {kind}(0)"),
    "shift_right": Primitive("{0} >> (" + _SHIFT_FITS + " ? int({1}) : 8 * int(sizeof({0})) - 1)"),
}
