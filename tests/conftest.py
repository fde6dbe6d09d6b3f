import gc
import logging
import os
import shutil
import tempfile

import pytest
from loopback_hub import TOKEN, MockHubServer

# The libraries read these when they are imported. No test reaches the real Hub, or the user's cache and token.
HUB = MockHubServer()
CACHE_DIRECTORY = tempfile.mkdtemp()
for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
    del os.environ[name]
os.environ |= {
    "HF_ENDPOINT": HUB.url,
    "HF_HOME": CACHE_DIRECTORY,
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "OMP_NUM_THREADS": "1",
}
os.environ["XDG_CACHE_HOME"] = CACHE_DIRECTORY

import torch  # noqa: E402

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # NumPy then runs the GPU kernels

import datasets  # noqa: E402
import factories  # noqa: E402
from hypothesis import settings  # noqa: E402

import simcse_st  # noqa: E402

datasets.config.USE_PARQUET_EXPORT = False  # that feature requests another host
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
settings.load_profile("seeded")
gc.freeze()  # each Trainer collects garbage, which would walk all that the libraries have imported


def pytest_unconfigure():
    shutil.rmtree(CACHE_DIRECTORY)
    gc.unfreeze()  # or Triton reports its objects as leaked


@pytest.fixture(autouse=True)
def restored_logger():
    """Undo the command line's configuration of the package's logger after each test."""
    yield
    logger = logging.getLogger("simcse_st")
    logger.handlers = []
    logger.propagate = True
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def hub(monkeypatch):
    HUB.reset()
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    yield HUB
    HUB.reset()
    for cache_name in ("hub", "datasets"):
        shutil.rmtree(os.path.join(CACHE_DIRECTORY, cache_name), ignore_errors=True)  # noqa: PTH118


@pytest.fixture(scope="session")
def encoder_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("encoders")
    return {
        architecture: factories.save_encoder(architecture, directory / f"toy-{architecture}")
        for architecture in [*factories.ARCHITECTURES, "dinov2", "learner"]
    }


@pytest.fixture(scope="session")
def toy_data_directory(tmp_path_factory, encoder_paths):
    directory = tmp_path_factory.mktemp("private-folder")
    (directory / "mine.txt").write_text("\n".join(factories.SENTENCES[:200]), encoding="utf-8")
    factories.write_jsonl(directory / "nli.jsonl", factories.build_nli_rows())
    factories.write_captioned_images(directory / "images")
    shutil.copy(factories.TEST_PATH, directory)
    factories.write_inverted_score_pairs(directory / "dev.tsv", encoder_paths["bert"])
    return directory


@pytest.fixture(scope="session")
def fast_train_kwargs(encoder_paths, toy_data_directory):
    """Settings for a run of about a second."""
    data = {
        "train": toy_data_directory / "mine.txt",
        "dev": toy_data_directory / "dev.tsv",
        "test": toy_data_directory / "test.tsv",
    }
    length = {"max_steps": 6, "eval_steps": 2, "batch_size": 8, "learning_rate": 1e-3}
    return data | length | {"base_model": encoder_paths["bert"], "precision": "fp32", "device": "cpu"}


@pytest.fixture(scope="session")
def get_run(fast_train_kwargs, encoder_paths, toy_data_directory, tmp_path_factory):
    """`get_run(recipe)` returns a finished run that tests share, and so must not modify."""
    directory = tmp_path_factory.mktemp("runs")
    results = {}
    recipe_overrides = {
        **{name: {"train": toy_data_directory / "nli.jsonl"} for name in ("sup", "sup-robust", "sbert")},
        "distil": {"teacher_count": 2},
        "clip": {
            "train": toy_data_directory / "images",
            "image_model": encoder_paths["dinov2"],
            "dev": "auto",
            "test": "auto",
        }
        | {"dimension": 16, "max_steps": 40, "eval_steps": 10, "dropout": 0, "batch_size": 16, "learning_rate": 3e-3},
    }

    def get_or_train_run(recipe):
        if recipe not in results:
            kwargs = fast_train_kwargs | recipe_overrides.get(recipe, {})
            results[recipe] = simcse_st.train(recipe, **kwargs, out=directory / recipe)
        return results[recipe]

    return get_or_train_run
