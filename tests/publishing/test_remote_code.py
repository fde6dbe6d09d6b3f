"""A model's custom code files are preserved by `train`, `export` and `publish`, and no other file is uploaded."""

import json
import shutil

import numpy as np
import pytest
from factories import SENTENCES, read_directory_contents
from sentence_transformers import SentenceTransformer

from simcse_st import SimCSEError, export, publish, train
from simcse_st.publishing.remote_code import list_code_files

TEXTS = SENTENCES[:3]
CODE_FILES = {
    "encoder.py": """
from transformers import BertModel
from .rotary import rotate

class RotatedModel(BertModel):
    def forward(self, input_ids=None, attention_mask=None, **kwargs):
        output = super().forward(input_ids=input_ids, attention_mask=attention_mask)
        output.last_hidden_state = rotate(output.last_hidden_state)
        return output
""",
    "rotary.py": "from .offsets import OFFSET\n\ndef rotate(states):\n    return states.roll(OFFSET, -1)\n",
    "offsets.py": "OFFSET = 3\n",
    "shift.py": """
from sentence_transformers.base.modules import Module

class Shift(Module):
    config_file_name = "shift.json"
    config_keys = ["amount"]

    def __init__(self, amount=0.0):
        super().__init__()
        self.amount = amount

    def forward(self, features):
        return features | {"sentence_embedding": features["sentence_embedding"] + self.amount}

    def save(self, output_path, **kwargs):
        self.save_config(output_path)
""",
}


@pytest.fixture(scope="module")
def custom_code_run(encoder_paths, fast_train_kwargs, tmp_path_factory):
    """A run whose base model has a custom transformers class and a custom sentence-transformers module."""
    base_directory = tmp_path_factory.mktemp("custom_base")
    SentenceTransformer(encoder_paths["bert"], device="cpu").save(str(base_directory), create_model_card=False)
    for name, code in CODE_FILES.items():
        (base_directory / name).write_text(code)
    config = json.loads((base_directory / "config.json").read_text())
    config["auto_map"] = {"AutoModel": "encoder.RotatedModel"}
    (base_directory / "config.json").write_text(json.dumps(config))
    modules = json.loads((base_directory / "modules.json").read_text())
    modules.append({"idx": 2, "name": "2", "path": "2_Shift", "type": "shift.Shift"})
    (base_directory / "modules.json").write_text(json.dumps(modules))
    (base_directory / "2_Shift").mkdir()
    (base_directory / "2_Shift/shift.json").write_text('{"amount": 0.5}')
    settings = fast_train_kwargs | {"base_model": base_directory, "dev": "none", "test": "none", "max_steps": 2}
    return train("robust", **settings, trust_remote_code=True, out=tmp_path_factory.mktemp("custom_run")).folder


@pytest.fixture
def run_directory(custom_code_run, tmp_path):
    return shutil.copytree(custom_code_run, tmp_path / "run")


def encode_with_stock_loader(source):
    return SentenceTransformer(str(source), device="cpu", trust_remote_code=True).encode(TEXTS)


def test_publish_uploads_custom_code_and_no_private_file(hub, run_directory):
    private_names = ["training_texts.npz", "train.py", "modeling_notes.py", "tickets.json", "2_Shift/notes.txt"]
    for name in ["training_texts.npz", *(f"model/{name}" for name in private_names)]:
        (run_directory / name).write_text("CONFIDENTIAL = 1")
    publish(run_directory, "me/model", trust_remote_code=True)
    uploaded_files = hub.repos["me/model"].files
    assert {name.rpartition("/")[2] for name in uploaded_files if name.endswith(".py")} == set(CODE_FILES)
    assert not any(b"CONFIDENTIAL" in content for content in uploaded_files.values())
    expected = encode_with_stock_loader(run_directory / "model")
    np.testing.assert_array_equal(encode_with_stock_loader("me/model"), expected)


@pytest.mark.parametrize(
    ("deleted_name", "expected"), [("model/offsets.py", "offsets.py"), (".simcse-st/ledger.json", "2_Shift/shift.json")]
)
def test_publish_rejects_an_incomplete_upload_before_any_request(hub, run_directory, deleted_name, expected):
    (run_directory / deleted_name).unlink()
    with pytest.raises(SimCSEError, match=f"nothing was uploaded.*{expected}"):
        publish(run_directory, "me/model", trust_remote_code=True)
    assert not hub.requests


def test_publish_uploads_missing_code_files_and_preserves_modified_ones(hub, get_run, custom_code_run):
    publish(custom_code_run, "me/model", trust_remote_code=True)
    repo = hub.repos["me/model"]
    published_files = repo.files
    repo.commit({name: content for name, content in published_files.items() if name != "rotary.py"})
    publish(custom_code_run, "me/model", trust_remote_code=True)
    assert repo.files == published_files

    repo.commit(published_files | {"offsets.py": b"OFFSET = 4\n", "demo.py": b""})
    with pytest.raises(SimCSEError, match="--overwrite"):
        publish(custom_code_run, "me/model", trust_remote_code=True)
    publish(get_run("unsup").folder, "me/model", overwrite=True)
    assert {name for name in repo.files if name.endswith(".py")} == {"offsets.py", "demo.py"}


def test_export_keeps_code_files_and_removes_them_with_their_model(custom_code_run, encoder_paths, tmp_path):
    (tmp_path / "script.py").write_text("")
    export(custom_code_run, tmp_path, trust_remote_code=True)
    np.testing.assert_array_equal(
        encode_with_stock_loader(tmp_path), encode_with_stock_loader(custom_code_run / "model")
    )
    export(encoder_paths["bert"], tmp_path)
    assert [name for name in read_directory_contents(tmp_path) if name.endswith(".py")] == ["script.py"]


def test_list_code_files_follows_tokenizers_and_cycles_within_the_directory(tmp_path):
    auto_map = {"AutoTokenizer": [None, "words.Tokenizer"], "AutoModel": "../outside.Model"}
    files = {
        "model/tokenizer_config.json": json.dumps({"auto_map": auto_map}),
        "model/config.json": "{corrupt",
        "model/words.py": "from .rules import split",
        "model/rules.py": "from .words import Tokenizer",
        "model/unused.py": "from .words import Tokenizer",
        "outside.py": "",
    }
    (tmp_path / "model").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert list_code_files(tmp_path / "model") == {"words.py", "rules.py"}
