"""The documentation's commands, snippets and links, and the command line's error messages."""

import doctest
import inspect
import re
import shlex
import shutil

import pandas as pd
import pytest
import transformers
from factories import (
    DEV_PATH,
    REPOSITORY_ROOT,
    SENTENCES,
    build_labeled_rows,
    read_directory_contents,
    serve_datasets,
    write_jsonl,
)
from loopback_hub import MockRepository
from matplotlib.figure import Figure
from PIL import Image
from retrieval_data import write_retrieval_files

import simcse_st
from simcse_st.cli.main import COMMANDS, main
from simcse_st.runs import Run

USER_PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
# The dev extra does not install LangChain and Qdrant, and the openai client needs a running server.
THIRD_PARTY_IMPORT = re.compile(r"^from (langchain_|qdrant_|openai )", re.M)


def serve_toy_models(hub, encoder_paths, reranker_directory):
    shutil.copytree(encoder_paths["bert"], reranker_directory)
    reranker = transformers.BertForSequenceClassification.from_pretrained(encoder_paths["bert"], num_labels=1)
    reranker.save_pretrained(reranker_directory)
    model_directories = {
        "google-bert/bert-base-uncased": encoder_paths["bert"],
        "distilbert/distilbert-base-uncased": encoder_paths["distilbert"],
        "sentence-transformers/all-MiniLM-L6-v2": encoder_paths["bert"],
        "intfloat/e5-small-v2": encoder_paths["bert"],
        "facebook/dinov2-small": encoder_paths["dinov2"],
        "cross-encoder/ms-marco-MiniLM-L6-v2": reranker_directory,
    }
    for model_id, model_directory in model_directories.items():
        hub.repos[model_id] = MockRepository(read_directory_contents(model_directory))


def write_documented_files(directory, toy_data_directory):
    shutil.copy(toy_data_directory / "mine.txt", directory / "my.txt")
    shutil.copy(DEV_PATH, directory / "dev.tsv")
    shutil.copytree(toy_data_directory / "images", directory / "emoji")
    write_retrieval_files(directory)
    (directory / "handbook/guides").mkdir(parents=True)
    (directory / "handbook/guides/refunds.md").write_text(f"# Refunds\n\n{SENTENCES[0]}")
    pairs = pd.DataFrame({"anchor": SENTENCES[:40], "positive": SENTENCES[40:80]})
    pairs.to_csv(directory / "pairs.csv", index=False)
    tickets = pd.DataFrame({"ID": [f"T-{number}" for number in range(50)], "Text": SENTENCES[300:350]})
    tickets = tickets.assign(Team=["billing", "delivery"] * 25, Created="2024-06-30")
    tickets.to_excel(directory / "tickets.xlsx", index=False)
    messages = pd.DataFrame(build_labeled_rows(1000)).drop_duplicates("text")
    messages[:800].drop(columns="label").rename_axis("id").to_csv(directory / "tickets.csv")
    messages[:100].to_csv(directory / "labels.csv", index=False)
    messages[800:].to_csv(directory / "more-labels.csv", index=False)
    (directory / "scifact/qrels").mkdir(parents=True)
    (directory / "scifact/qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n1\t1\t1\n")
    beir_records = [{"_id": index, "text": SENTENCES[index]} for index in range(5)]
    for name in ("corpus", "queries"):
        write_jsonl(directory / f"scifact/{name}.jsonl", beir_records)


@pytest.fixture
def docs_workspace(hub, encoder_paths, toy_data_directory, tmp_path, monkeypatch):
    """A working directory and a mock Hub with toy versions of the files, models and datasets that the docs name."""
    monkeypatch.chdir(tmp_path)
    serve_datasets(hub)
    serve_toy_models(hub, encoder_paths, tmp_path / "reranker")
    write_documented_files(tmp_path, toy_data_directory)


def parse_cli_commands(shell_block):
    """Return the arguments of each `simcse-st` line."""
    commands = [shlex.split(line, comments=True) for line in shell_block.splitlines()]
    return [command[1:] for command in commands if command[:1] == ["simcse-st"]]


def shorten_training(arguments):
    """Return `arguments` with a training command limited to two steps, and a sweep to its first seed.

    Loading and scoring the default validation and test sets is half the time of a toy run. The README's commands, which
    have no --out, cover those defaults, so the other commands skip them.
    """
    if arguments[0] == "sweep":
        single_seed_command = re.sub(r"(--seeds \d+)( \d+)*", r"\1", shlex.join(arguments))
        return [*shlex.split(single_seed_command), "--max-steps", "2", "--dev", "dev.tsv"]
    if arguments[0] == "serve":
        return [*arguments, "--port", "0"]
    if arguments[0] != "train":
        return arguments
    if "--out" in arguments and "--dev" not in arguments:
        return [*arguments, "--max-steps", "2", "--dev", "none"]
    return [*arguments, "--max-steps", "2"]


def list_heading_anchors(page):
    """Return the anchors that GitHub generates for the page's headings."""
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def save_placeholder_plot(figure, file, **options):
    Image.new("RGB", (1, 1)).save(file, "png")


def test_documented_commands_and_snippets_run(docs_workspace, monkeypatch, capsys):
    monkeypatch.setattr(Figure, "savefig", save_placeholder_plot)  # rendering is slow, and tests/reporting covers it
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)  # it never returns, and tests/server covers it
    executed_commands = set()
    for page in USER_PAGES:  # in order, since later pages use the runs of earlier ones
        for language, block in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(encoding="utf-8"), re.S):
            if language == "sh":
                for arguments in parse_cli_commands(block):
                    exit_status = main(shorten_training(arguments))
                    assert exit_status == 0, f"{page.name}: {arguments}: {capsys.readouterr().err[-500:]}"
                    executed_commands.add(arguments[0])
            elif not THIRD_PARTY_IMPORT.search(block):
                exec(block, {})
    assert executed_commands == set(COMMANDS)


def test_public_classes_have_passing_doctests(docs_workspace, get_run):
    shutil.copytree(get_run("robust").folder, "runs/robust")
    public_objects = [getattr(simcse_st, name) for name in simcse_st.__all__]
    for public_class in [*filter(inspect.isclass, public_objects), Run]:
        namespace = dict(vars(inspect.getmodule(public_class)))
        example = doctest.DocTestParser().get_doctest(public_class.__doc__, namespace, public_class.__name__, None, 0)
        results = doctest.DocTestRunner().run(example)
        assert results.attempted and not results.failed, public_class


def test_relative_links_resolve_to_files_and_headings():
    for page in [*USER_PAGES, REPOSITORY_ROOT / "CONTRIBUTING.md"]:
        for link in re.findall(r"\]\((?!http)([^)]+)", page.read_text(encoding="utf-8")):
            relative_path, _, anchor = link.partition("#")
            target = page.parent / relative_path if relative_path else page
            assert target.exists(), f"{page.name}: {link}"
            assert not anchor or anchor in list_heading_anchors(target), f"{page.name}: {link}"


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("train --batchsize 3", "--batchsize"),
        ("train --batch-size many", "--batch-size 'many'"),
        ("train robust --train missing.txt --dev none", "missing.txt: no such file"),
        ("train", "--train FILE.*demo"),
        ("evaluate no/model --data {dev}", "did not return a model"),
        ("publish nowhere me/model", "not a finished run"),
        ("search nowhere query", "not an index"),
        ("sweep --vary dropout --out grid", "FIELD=A,B"),
    ],
)
def test_main_reports_usage_error_in_one_line(hub, tmp_path, monkeypatch, capsys, command, expected_message):
    monkeypatch.chdir(tmp_path)
    assert main([argument.format(dev=DEV_PATH) for argument in command.split()]) == 1
    stdout, stderr = capsys.readouterr()
    assert not stdout
    assert re.match(f"error: .*{expected_message}", stderr.splitlines()[-1])
    assert not list(tmp_path.iterdir())
