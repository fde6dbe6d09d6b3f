"""The `simcse-st` command: each subcommand calls the public function of the same name."""

import inspect
import json
import os
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import simcse_st
from simcse_st.choices import CARD_FIELDS
from simcse_st.cli import formatting, parser
from simcse_st.cli.console import enable_console_logging, silence_library_logs
from simcse_st.cli.index_formatting import format_index_result
from simcse_st.errors import SimCSEError
from simcse_st.hub.scope import enter_hub_scope


@dataclass(frozen=True)
class Command:
    """How the command line wraps one public function.

    Attributes:
        format_result: Renders the function's result as text, given the parsed keyword arguments.
        has_json_flag: Whether the command accepts --json.
        required_parameters: Parameters that are optional in Python and required on the command line.
        accepts_recipe_field: Whether the function takes a recipe field of this name as a keyword.
        imports_torch: Whether every call imports the machine learning libraries.
        interrupt_advice: What to print after Ctrl-C.
        is_failure: Whether a result gives a non-zero exit status.
    """

    format_result: Callable[[Any, dict[str, Any]], str]
    has_json_flag: bool = False
    required_parameters: Collection[str] = ()
    accepts_recipe_field: Callable[[str], bool] | None = None
    imports_torch: bool = True
    interrupt_advice: str = ""
    is_failure: Callable[[Any], bool] = lambda result: False


COMMANDS = {
    "train": Command(
        formatting.format_training_result,
        accepts_recipe_field=lambda field_name: True,
        interrupt_advice="Repeat the command with --resume to continue.",
    ),
    "evaluate": Command(formatting.format_evaluation_results, has_json_flag=True),
    "report": Command(formatting.format_output_path),
    "sweep": Command(
        formatting.format_sweep_results,
        accepts_recipe_field=lambda field_name: field_name not in ("seed", "push_to_hub", "public"),
        interrupt_advice="Repeat the command to continue.",
        is_failure=lambda cells: any(cell.failures for cell in cells),
    ),
    "export": Command(formatting.format_output_path),
    "publish": Command(formatting.format_publish_result, accepts_recipe_field=CARD_FIELDS.__contains__),
    "encode": Command(formatting.format_encode_result, required_parameters=["out"]),
    "index": Command(format_index_result),
    "remove": Command(formatting.format_remove_result, imports_torch=False),
    "search": Command(formatting.format_hits, has_json_flag=True, imports_torch=False),
    "classify": Command(formatting.format_predictions, has_json_flag=True, imports_torch=False),
    "cluster": Command(formatting.format_clusters, required_parameters=["out"]),
    "deduplicate": Command(formatting.format_duplicates, required_parameters=["out"]),
    "serve": Command(lambda result, kwargs: "Stopped."),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line.

    Args:
        arguments: The arguments after the program name. The default is `sys.argv[1:]`.

    Returns:
        The exit status: 0, 1 after an error, or 130 after Ctrl-C.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    command_name, *tokens = arguments or ["--help"]
    try:
        if command_name in ("--help", "-h"):
            print(_format_usage())
            return 0
        if command_name == "--version":
            print(f"simcse-st {simcse_st.__version__}")
            return 0
        return _run_command(command_name, tokens)
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (SimCSEError, OSError) as error:
        print("error:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        is_command_run = command_name in COMMANDS and not {"--help", "-h"}.intersection(tokens)
        advice = COMMANDS[command_name].interrupt_advice if is_command_run else ""
        print(f"\nInterrupted. {advice}".rstrip(), file=sys.stderr)
        return 130


def _format_usage() -> str:
    header = "Usage: simcse-st COMMAND ...\n\nFine-tune, evaluate and publish embedding models.\n"
    command_lines = [f"  {name:<13}{parser.get_summary(getattr(simcse_st, name))}" for name in COMMANDS]
    return "\n".join([header, *command_lines, "\nEach command has its own --help. --version prints the version."])


@enter_hub_scope()  # a streamed result may load its model after the command's function has returned
def _run_command(command_name: str, tokens: Sequence[str]) -> int:
    if command_name not in COMMANDS:
        raise SimCSEError(f"unknown command {command_name!r}: choose from {', '.join(COMMANDS)}")
    command = COMMANDS[command_name]
    function = getattr(simcse_st, command_name)
    extra_flags = _build_extra_flags(command, tokens)
    parsed = parser.parse_arguments(command_name, function, extra_flags, command.required_parameters, tokens)
    if parsed is None:
        return 0
    args, kwargs = parsed
    prints_json = kwargs.pop("json", False)
    if command_name == "train":  # report an invalid setting before the slow imports
        from simcse_st.recipes import make_recipe

        make_recipe(*args, **kwargs)

    silence_library_logs(may_import=command.imports_torch)
    is_main_process = int(os.environ.get("RANK", 0)) == 0
    if is_main_process:
        enable_console_logging()
    result = function(*args, **kwargs)
    if is_main_process:
        _print_result(command, result, kwargs, prints_json)
    return int(command.is_failure(result))


def _build_extra_flags(command: Command, tokens: Sequence[str]) -> list[inspect.Parameter]:
    """Build the flags that the function's own signature does not declare."""
    flags = []
    if command.accepts_recipe_field:
        from simcse_st.cli.recipe_flags import build_recipe_flags  # validating the recipes' classes is slow

        flags = build_recipe_flags(command.accepts_recipe_field, tokens)
    if command.has_json_flag:
        flags.append(parser.build_boolean_flag("json", "Print JSON."))
    return flags


def _print_result(command: Command, result: Any, kwargs: dict[str, Any], prints_json: bool) -> None:
    """Print a result. An iterator's items are flushed one by one, since a client may be waiting for each."""
    is_stream = isinstance(result, Iterator)
    json_indent = None if is_stream else 2
    for item in result if is_stream else [result]:
        print(json.dumps(item, indent=json_indent) if prints_json else command.format_result(item, kwargs), flush=True)
