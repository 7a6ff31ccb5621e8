"""Fitting a suite to the sizes that an assignment allows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from cudaops_cli.errors import InputError, notice
from cudaops_cli.jobs.suites.recipe import Recipe
from cudaops_cli.jobs.testing.constraints import Constraints
from cudaops_cli.jobs.testing.samples import resized, spelled
from cudaops_cli.text import counted


def fit(recipes: Sequence[Recipe], constraints: Constraints, complete: bool) -> list[Recipe]:
    """The recipes with sizes that meet the constraints, and without the repeats that this makes.

    With `complete`, each value that the constraints list gets a case if it would have none.
    """
    constraints.check({name: None for recipe in recipes for name in recipe.sizes}, "this suite")
    fitted = [_resized(recipe, constraints.fit(recipe.sizes)) for recipe in recipes]
    if unfit := [x.name for x, new in zip(recipes, fitted, strict=True) if new is None]:
        if len(unfit) == len(recipes):
            raise InputError(f"{recipes[0].op} has no input of the allowed sizes")
        notice(f"{counted(len(unfit), 'case')} cannot have the allowed sizes: {', '.join(unfit)}")
    found = [recipe for recipe in fitted if recipe]
    if complete:
        found += _for_unused_values(found, constraints)
    distinct: dict[str, Recipe] = {}
    for recipe in found:
        distinct.setdefault(
            repr(replace(recipe, name="", about="", shape=spelled(recipe.sizes))), recipe
        )
    return list(distinct.values())


def _resized(recipe: Recipe, sizes: Mapping[str, int]) -> Recipe | None:
    if sizes == recipe.sizes:
        return recipe
    if not (call := resized(recipe.call, sizes)):
        return None
    shape, extra = spelled(sizes), {name: call.inputs[name] for name in recipe.extra}
    if recipe.tests_sizes:  # A name such as n127 would now be false.
        name = f"{recipe.op}-{'x'.join(map(str, sizes.values()))}"
        return replace(recipe, name=name, shape=shape, about=shape)
    about = recipe.about and f"{recipe.about}; fitted to {shape}"
    return replace(recipe, shape=shape, about=about, extra=extra)


def _for_unused_values(recipes: Sequence[Recipe], constraints: Constraints) -> Iterator[Recipe]:
    plain = [(recipe, recipe.sizes) for recipe in recipes if recipe.tests_sizes]
    used = {(recipe.op, *size) for recipe, sizes in plain for size in sizes.items()}
    for recipe, sizes in plain:
        for name in sizes:
            for value in constraints.choices(name, sizes) or ():
                if (recipe.op, name, value) not in used:
                    used.add((recipe.op, name, value))
                    yield from filter(None, [_resized(recipe, {**sizes, name: value})])
