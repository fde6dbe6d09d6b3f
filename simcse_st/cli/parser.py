"""Build a command's flags from its function's signature and docstring.

Cyclopts parses them. tyro has no public interface that reduces its errors to one line.
"""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any

from cyclopts import App, CycloptsError, Parameter

from simcse_st.commands.arguments import POSITIONAL
from simcse_st.errors import SimCSEError
from simcse_st.recipes import RECIPES

_PARAMETER_DEFAULTS = Parameter(
    consume_multiple=(1, None),
    allow_repeating=True,
    negative_iterable=(),
    negative_bool=(),
    negative_none=(),
    json_list=False,
    json_dict=False,
)


def get_summary(function: Callable[..., Any]) -> str:
    """Return the first sentence of a function's docstring."""
    return (inspect.getdoc(function) or "").partition(".")[0] + "."


def build_boolean_flag(name: str, description: str) -> inspect.Parameter:
    """Build a flag that takes no value and defaults to False."""
    annotation = Annotated[bool, Parameter(help=description, show_default=False)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=False, annotation=annotation)


def parse_arguments(
    command_name: str,
    function: Callable[..., Any],
    extra_flags: Sequence[inspect.Parameter],
    required_parameters: Collection[str],
    tokens: Sequence[str],
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Parse a command's arguments.

    Args:
        command_name: The subcommand, for the usage line.
        function: The public function whose signature and docstring declare the flags.
        extra_flags: Further flags, which the function takes as keywords or which the caller removes.
        required_parameters: Parameters to require although they have a default.
        tokens: The arguments after the subcommand.

    Returns:
        The positional and keyword arguments that were given, without defaults. None if help was printed.
    """
    function_flags = {
        name: _to_flag(parameter, is_required=name in required_parameters)
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is not inspect.Parameter.VAR_KEYWORD
    }
    flags = {flag.name: flag for flag in extra_flags} | function_flags
    parameters = sorted(flags.values(), key=lambda flag: flag.kind)

    def signature_stub() -> None: ...

    vars(signature_stub)["__signature__"] = inspect.Signature(parameters)
    signature_stub.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    signature_stub.__doc__ = function.__doc__
    program_name = f"simcse-st {command_name}"
    recipes_note = f"The recipes are {', '.join(RECIPES)}. Name one before --help to see its settings and defaults."
    app = App(
        program_name,
        default_command=signature_stub,
        default_parameter=_PARAMETER_DEFAULTS,
        version_flags=(),
        help_format="plaintext",
        help_epilogue=recipes_note if "recipe" in function_flags else "",
    )
    try:
        handler, bound_arguments, _ = app.parse_args(tokens, print_error=False, exit_on_error=False)
    except CycloptsError as error:
        raise SimCSEError(f"{str(error).rstrip('.')} (see `{program_name} --help`)") from None
    if handler is not signature_stub:  # the help printer
        handler(*bound_arguments.args, **bound_arguments.kwargs)
        return None
    return bound_arguments.args, bound_arguments.kwargs


def _to_flag(parameter: inspect.Parameter, *, is_required: bool) -> inspect.Parameter:
    """Make a function's parameter keyword-only, unless it is variadic or annotated as `Positional`."""
    kind = parameter.kind
    if kind is not inspect.Parameter.VAR_POSITIONAL:
        is_positional = POSITIONAL in getattr(parameter.annotation, "__metadata__", ())
        kind = inspect.Parameter.POSITIONAL_ONLY if is_positional else inspect.Parameter.KEYWORD_ONLY
    default = inspect.Parameter.empty if is_required else parameter.default
    annotation: Any = Annotated[parameter.annotation, Parameter(show_default=bool(default))]  # type: ignore[name-defined]
    return parameter.replace(kind=kind, default=default, annotation=annotation)
