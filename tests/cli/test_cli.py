"""Flags come from the public functions' and the recipes' own declarations."""

import functools
import tomllib

import pytest
from factories import REPOSITORY_ROOT, run_python

import simcse_st
from simcse_st.cli import main as cli
from simcse_st.pipeline.provenance import build_repeat_command
from simcse_st.recipes import RECIPES, format_flag, get_recipe_fields, make_recipe


@pytest.fixture
def parse_command(monkeypatch):
    """Return the arguments that a command line passes to its function."""

    class CallIntercepted(Exception):  # noqa: N818 - a signal, not an error
        pass

    def capture_arguments(name, *tokens):
        @functools.wraps(getattr(simcse_st, name))
        def intercept_call(*args, **kwargs):
            raise CallIntercepted(args, kwargs)

        monkeypatch.setattr(simcse_st, name, intercept_call)
        with pytest.raises(CallIntercepted) as call:
            cli.main([name, *tokens])
        monkeypatch.undo()
        return call.value.args

    return capture_arguments


@pytest.mark.parametrize("token", ["none", "None", "null", "[1, 2]", '{"a": 1}', "007", "a,b", "@file", " x ", "true"])
def test_parse_arguments_keeps_tokens_as_strings(parse_command, token):
    assert parse_command("search", "index", token) == (("index", token), {})
    (_, inputs), options = parse_command(
        "classify", "m", token, token, "--labels", token, "b", "--labels", "c", "--template", token
    )
    assert (list(inputs), list(options["labels"]), options["template"]) == ([token] * 2, [token, "b", "c"], token)


def test_parse_arguments_uses_the_last_repeated_flag(parse_command):
    assert parse_command("train", "--seed", "1", "--resume", "--seed", "2", "--resume")[1] == {
        "seed": "2",
        "resume": True,
    }
    assert parse_command("search", "i", "q", "--top-k", "1", "--top-k", "2")[1] == {"top_k": 2}


def test_parse_arguments_converts_recipe_flags(parse_command):
    tokens = ["--batch-size", "8", "sup", "--no-hard-negatives", "--head", "none", "--columns", "a", "b", "--resume"]
    expected = {"batch_size": "8", "hard_negatives": False, "head": "none", "columns": ["a", "b"], "resume": True}
    assert parse_command("train", *tokens) == (("sup",), expected)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("demo", {"epochs": 2}),
        ("demo", {"max_steps": None}),
        ("robust", {"pooling": "cls_mlp"}),
        ("robust", {"head": None, "query_prompt": "- ask: ", "document_prompt": ""}),
        ("prompt", {"pooling": None}),
        ("sup", {"supervised": False, "columns": ["-a", "b c"]}),
    ],
)
def test_repeat_command_reproduces_the_recipe(parse_command, name, settings):
    recipe = make_recipe(name, **settings)
    positional, options = parse_command(*build_repeat_command(recipe)[1:])
    assert make_recipe(*positional, **options) == recipe


def test_repeat_command_omits_non_training_fields():
    recipe = make_recipe("sup", push_to_hub="me/a", public=True, overwrite=True, authors="Team", seed=1)
    assert build_repeat_command(recipe) == ["simcse-st", "train", "sup", "--seed", "1"]


def test_help_lists_every_flag_with_its_description(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    for recipe in RECIPES:
        assert cli.main(["train", recipe, "--help"]) == 0
        help_text = capsys.readouterr().out
        assert all(
            format_flag(name) in help_text and f.description[:15] in help_text
            for name, f in get_recipe_fields(recipe).items()
        )
        assert ("--image-model" in help_text) == (recipe == "clip")


def test_train_help_groups_flags_by_subject(capsys):
    assert cli.main(["train", "sup", "--help"]) == 0
    help_text = capsys.readouterr().out
    landmarks = [" Data ", "--train ", " Model ", "--base-model ", " Method ", "--temperature ", " Optimization "]
    landmarks += [
        "--learning-rate ",
        " Hardware ",
        "--precision ",
        " Output and ",
        "--resume ",
        " Publishing ",
        "--public",
    ]
    positions = [help_text.index(landmark) for landmark in landmarks]
    assert positions == sorted(positions)


def test_main_prints_the_version(capsys):
    expected = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert cli.main(["--version"]) == 0
    assert capsys.readouterr().out == f"simcse-st {expected}\n"


@pytest.mark.parametrize("arguments", [[], ["--help"], ["-h"], ["train", "--help"]])
def test_main_handles_an_interrupt_during_help(monkeypatch, capsys, arguments):
    def raise_interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(cli.parser, "get_summary", raise_interrupt)
    monkeypatch.setattr(cli.parser, "parse_arguments", raise_interrupt)
    assert cli.main(arguments) == 130
    assert capsys.readouterr().err == "\nInterrupted.\n"


def test_help_version_and_load_run_import_no_torch():
    script = (
        "import sys; sys.modules['torch'] = sys.modules['datasets'] = sys.modules['pandas'] = None\n"
        "from simcse_st.cli.main import COMMANDS, main\n"
        "assert not any(main([*name.split(), '--help']) for name in ['', *COMMANDS])\n"
        "assert not main(['--version'])\n"
        "from simcse_st import load_run\n"
        f"assert load_run({str(REPOSITORY_ROOT / 'tests/fixtures/stored/version-1/run')!r}).steps"
    )
    assert "--reranker" in run_python("-c", script)
    assert "--image-model" in run_python(REPOSITORY_ROOT / "train.py", "clip", "--help")
    assert "--suite" in run_python(REPOSITORY_ROOT / "evaluate.py", "--help")
