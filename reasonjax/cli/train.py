"""`reasonjax train [RECIPE | FILE.py] [--config NAME | FILE] [flags]`."""

from reasonjax.config import parse_flags, take_config
from reasonjax.recipes import DEFAULT_RECIPE, load_recipe, recipe_names


def main(arguments: list[str]) -> None:
    named = arguments.pop(0) if arguments and not arguments[0].startswith("-") else None
    table, flags = take_config(arguments)
    name = named or str(table.get("recipe", DEFAULT_RECIPE))
    if {"-h", "--help"} & set(flags):
        print("usage: reasonjax train [RECIPE | FILE.py] [--config NAME | FILE] [OPTIONS]")
        print(f"Recipes: {', '.join(recipe_names())}. These are the options of {name}.\n")
    recipe = load_recipe(name)
    defaults = recipe.settings(table)
    recipe.main(parse_flags(type(defaults), flags, f"reasonjax train {name}", defaults)).show()
