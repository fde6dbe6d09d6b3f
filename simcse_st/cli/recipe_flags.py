"""Build command-line flags from the recipes' fields."""

import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, get_args, get_origin

from cyclopts import Group, Parameter, Token

from simcse_st.recipes import RECIPES, HelpGroup, get_recipe_defaults, get_recipe_fields

_HELP_GROUPS = {group: Group.create_ordered(group.value) for group in HelpGroup}


def build_recipe_flags(accepts_field: Callable[[str], bool], tokens: Sequence[str]) -> list[inspect.Parameter]:
    """Build a flag for each recipe field.

    Args:
        accepts_field: Whether the command takes the field of this name, which may belong to any recipe.
        tokens: The command's arguments. The help text lists the fields and defaults of the recipe that they name.

    Returns:
        Keyword-only parameters that default to None, so that only the given flags reach the recipe.
    """
    recipe_name = next((token for token in tokens if token in RECIPES), "unsup")
    defaults = get_recipe_defaults(recipe_name)
    fields = {name: field for recipe in (*RECIPES, recipe_name) for name, field in get_recipe_fields(recipe).items()}
    negatable_names = {
        name for recipe in RECIPES for name, value in get_recipe_defaults(recipe).items() if value is True
    }
    flags = []
    for name in dict.fromkeys([*defaults, *fields]):
        if name not in fields or not accepts_field(name):
            continue
        field = fields[name]
        default = defaults.get(name)
        help_group = next((item for item in field.metadata if isinstance(item, HelpGroup)), HelpGroup.METHOD)
        help_options = Parameter(
            help=" ".join((field.description or "").split()),
            group=_HELP_GROUPS[help_group],
            show=name in defaults,
            show_default=str(default) if default else False,
        )
        annotation: Any
        if field.annotation is bool:
            negation = Parameter(negative_bool="no-" if name in negatable_names else ())
            annotation = Annotated[bool | None, help_options, negation]
        else:  # the value stays a string, which the recipe converts and validates
            metavar = "|".join(_list_choices(field.annotation)) or name.rpartition("_")[2].upper()
            string_type = list[str] | None if get_origin(field.annotation) is tuple else str | None
            conversion = Parameter(metavar=metavar, converter=_build_converter(field.annotation))
            annotation = Annotated[string_type, help_options, conversion]
        flags.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    return flags


def _list_choices(annotation: Any) -> tuple[str, ...]:
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return tuple(choice for argument in get_args(annotation) for choice in _list_choices(argument))


def _build_converter(annotation: Any) -> Callable[[Any, Sequence[Token]], Any]:
    """Build a converter that keeps tokens as strings, except for "None" where the field is optional."""

    def convert_tokens(_: Any, tokens: Sequence[Token]) -> Any:
        if get_origin(annotation) is tuple:
            return [token.value for token in tokens]
        value = tokens[-1].value
        return None if value == "None" and type(None) in get_args(annotation) else value

    return convert_tokens
