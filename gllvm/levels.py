"""What each term's level is called: `unit`, `unit_obs`, `cluster`, `phy`, and so on."""

from collections.abc import Mapping, Sequence

import numpy as np

from drm.errors import DataError, FormulaError, suggestion
from drm.formula import Expr, Factor, Name, Table
from drm.specify.structures import first_rows
from gllvm.keywords import SOURCES, Keyword

type Group = frozenset[Expr]


def name_levels(keywords: Sequence[Keyword], roles: Mapping[str, str | None], table: Table) -> list[str]:
    """A distinct name for each keyword. `roles` gives the columns of `unit`, `unit_obs` and `cluster`, if known."""
    groups = {role: named_group(role, column, table) for role, column in roles.items() if column is not None}
    groups = _with_plain_roles(groups, keywords, table)
    names: list[str] = []
    for keyword in keywords:
        if keyword.name and keyword.mode != "coef":
            if [other.name for other in keywords if other.call != keyword.call].count(keyword.name):
                raise FormulaError(f'Two terms have name = "{keyword.name}". Give each a name of its own.')
            name = keyword.name
        elif keyword.mode == "coef":
            name = "column_coef"
        elif keyword.source:
            name = SOURCES[keyword.source][1]
        else:
            own = (role for role in ("unit", "unit_obs", "cluster") if groups.get(role) == frozenset(keyword.group))
            name = next(own, ":".join(getattr(expr, "name", None) or str(expr) for expr in keyword.group))
        name = (name if keyword.dpar == "mu" else f"{name}_{keyword.dpar}").replace("/", "_")
        numbered = (name if number == 1 else f"{name}{number}" for number in range(1, len(keywords) + 1))
        names.append(next(each for each in numbered if each not in names))
    return names


def named_group(role: str, column: object, table: Table) -> Group:
    """A column, or several as in "individual:occasion"."""
    parts = [str(column)] if str(column) in table else [part.strip() for part in str(column).split(":")]
    for part in parts:
        if part not in table:
            raise DataError(f"{role}='{column}' is not a column of the data. {suggestion(part, table.columns)}")
    return frozenset(map(Name, parts))


def _with_plain_roles(groups: dict[str, Group], keywords: Sequence[Keyword], table: Table) -> dict[str, Group]:
    """Left unsaid, `unit` is the first ordinary grouping that lies within no other, and `unit_obs` lies within it."""
    ordinary = [frozenset(k.group) for k in keywords if not k.source and k.mode != "coef"]
    free = [group for group in dict.fromkeys(ordinary) if group not in groups.values()]

    def within(inner: Group, outer: Group) -> bool:
        return _nested(table.grouping(inner).take(slice(None)), table.grouping(outer))

    if "unit" not in groups:
        outermost = (group for group in free if not any(other != group and within(group, other) for other in free))
        if unit := next(outermost, None) or next(iter(free), None) or groups.get("cluster"):
            groups["unit"] = unit
    if "unit" not in groups:
        return groups
    if "unit_obs" not in groups:
        if inner := next((g for g in free if g != groups["unit"] and within(g, groups["unit"])), None):
            groups["unit_obs"] = inner
    elif groups["unit_obs"] in ordinary and not within(groups["unit_obs"], groups["unit"]):
        outer, occasion = (":".join(sorted(map(str, groups[role]))) for role in ("unit", "unit_obs"))
        raise DataError(
            f"The labels of unit_obs ('{occasion}') recur in different units ('{outer}'), so its term would tie those "
            f"units together. For occasions within a unit write {outer}:{occasion}, after the bar and as unit_obs. "
            "For occasions that the units share, leave unit_obs out."
        )
    return groups


def _nested(inner: Factor, outer: Factor) -> bool:
    return bool(np.array_equal(outer.codes[first_rows(inner)][inner.codes], outer.codes))
