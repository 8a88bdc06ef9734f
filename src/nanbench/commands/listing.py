"""List the recipes, their variants, and the suites."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    """It takes none."""


def run(options: Namespace) -> None:
    from nanbench.bench.config.own_remedies import remedy_files, variant_fields
    from nanbench.bench.config.recipes import find_recipe, recipe_files
    from nanbench.bench.config.suites import find_suite, suite_files
    from nanbench.bench.home import RESULTS

    published = {(path.parent.name, path.name.partition("-")[0]) for path in RESULTS.glob("records/*/*/*/*.json")}
    for name in recipe_files():
        recipe = find_recipe(name)[1]
        print(f"{name}: {recipe.about} (sizes: {', '.join(recipe.sizes)})")
        for variant_name, variant in recipe.variants.items():
            is_same_as_reported = not variant.set and (name, "reported") in published
            mark = " " if is_same_as_reported or (name, variant_name) in published else "*"
            print(f"  {variant_name:21}{mark} changes {variant.changes:9} {variant.about}")
        print()
    print("* This variant has no published run, so nothing is known of its effect.\n")
    for name in remedy_files():
        print(f"remedies/{name}.py, a variant of every recipe: {variant_fields(name)['about']}\n")
    print("suites:")
    for name in suite_files():
        print(f"  {name:21} {find_suite(name)[1].about}")
