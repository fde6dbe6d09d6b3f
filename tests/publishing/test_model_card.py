"""Model card rendering: escaping, custom templates and the command that reproduces a run."""

import re
import shlex
import shutil

import pytest
from factories import load_run_weights
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from simcse_st import SimCSEError, publish, train
from simcse_st.cli.main import main
from simcse_st.publishing.model_card import render_card


def parse_markdown(markdown):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)


def get_plain_text(token):
    return "".join(child.content for child in token.children if child.type == "text")


def test_card_command_reproduces_the_run(get_run, toy_data_directory, encoder_paths, tmp_path, monkeypatch):
    result = get_run("robust")
    shutil.copytree(toy_data_directory, tmp_path, dirs_exist_ok=True)
    shutil.copytree(encoder_paths["bert"], tmp_path / "toy-bert")
    monkeypatch.chdir(tmp_path)
    arguments = re.search(r"^    simcse-st (.*)", render_card(result.run), re.M)[1]
    assert main(shlex.split(arguments)) == 0
    assert load_run_weights(tmp_path / "runs/robust").equal(load_run_weights(result.folder))


@pytest.mark.parametrize(
    "text",
    ["{{ 7 * 7 }} {% raw %}", "a | b", "---", "x\n---\nlicense: mit", "\"q\" 'r' &amp;", "<script>alert(1)</script>",
     "[a](javascript:b) ![c](d)", "# *a* _b_ `c` ~~d~~ \\", "1. item", "12) item", "- item", "```"],
)  # fmt: skip
def test_render_card_escapes_user_text(get_run, text):
    def render_card_with_text(user_text):
        run = get_run("unsup").run.model_copy(deep=True)
        run.settings |= {"description": user_text, "authors": [user_text], "data_name": user_text}
        run.test.data.name = user_text
        run.command.append(user_text)
        return ModelCard(render_card(run))

    card = render_card_with_text(text)
    assert card.data.license is None
    assert card.data.eval_results[0].dataset_name == text
    tokens = parse_markdown(card.text)
    inline_texts = [get_plain_text(token) for token in tokens if token.children]
    normalized_text = " ".join(text.split())
    assert inline_texts.count(normalized_text) == 3  # the description and two table cells
    assert f"Authors: {normalized_text}" in inline_texts
    expected_tokens = parse_markdown(render_card_with_text("x").text)
    assert [token.type for token in tokens] == [token.type for token in expected_tokens]


def test_train_validates_and_stores_a_custom_template(fast_train_kwargs, tmp_path):
    template_path = tmp_path / "card.md"
    template_path.write_text("{{ run.dev_spearmen }}")
    with pytest.raises(SimCSEError, match="dev_spearmen"):
        train(**fast_train_kwargs, card_template=template_path, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    template_path.write_text("---\n{{ metadata }}\n---\n{{ repo }}: {{ run.dev_spearman | figure }}")
    run = train(**fast_train_kwargs | {"max_steps": 2}, card_template=template_path, out=tmp_path / "run").run
    template_path.unlink()
    assert publish(tmp_path / "run", "me/a", dry_run=True).card.endswith(f"me/a: {run.dev_spearman:.2f}")
