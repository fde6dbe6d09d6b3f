"""Load exports in older releases of sentence-transformers and transformers, and compare their embeddings.

python benchmarks/old_versions.py runs/robust runs/prompt my-export

Without arguments it exports small random ModernBERT, Gemma 3, Qwen3, Llama and GPT-NeoX models.
The exit status is 1 if a model loads and gives different embeddings.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from simcse_st import export
from simcse_st.models.loading import load_model
from simcse_st.models.probes import LONG_PROBE_TEXT, SHORT_PROBE_TEXTS, compute_max_difference
from simcse_st.models.sources import resolve_model_directory

REQUESTS_PACKAGES = ["requests", "urllib3", "charset_normalizer"]
RELEASES = {
    "3.4.1": ["transformers==4.49.0", "huggingface_hub<1", "datasets==3.6.0", "tokenizers==0.21.4", *REQUESTS_PACKAGES],
    "5.1.2": ["transformers==4.57.1", "huggingface_hub<1", "datasets==3.6.0", "tokenizers==0.22.1", *REQUESTS_PACKAGES],
    "6.0.1": [],
}
TOLERANCE = 1e-5
ENCODE_PROGRAM = """
import json, sys
sys.modules["simcse_st"] = None
from sentence_transformers import SentenceTransformer
directories, texts = json.load(sys.stdin)
results = []
for directory in directories:
    try:
        results.append(SentenceTransformer(directory, device="cpu").encode(texts).tolist())
    except Exception as error:
        results.append(repr(error)[:80])
print(json.dumps(results))
"""


def install_packages(target_directory: Path, packages: list[str]) -> dict[str, str]:
    """Install `packages` without dependencies, so that torch is shared. Return the environment that imports them."""
    if not target_directory.exists():
        options = ["-q", "--no-compile", "--no-deps", "--target", str(target_directory)]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *packages], check=True)
    return os.environ | {"PYTHONPATH": str(target_directory), "HF_HUB_OFFLINE": "1"}


def export_random_models(output_directory: Path) -> dict[str, Path]:
    sys.path.append(str(Path(__file__).parents[1] / "tests/helpers"))
    from legacy_models import LEGACY_MODEL_CONFIGS, build_legacy_model

    models = {name: build_legacy_model(name, output_directory / "checkpoints" / name) for name in LEGACY_MODEL_CONFIGS}
    return {name: export(model, output_directory / name) for name, model in models.items()}


def compare_releases(models: dict[str, Path], package_directory: Path) -> bool:
    """Print one line for each release and model. Return whether every model that loaded is within `TOLERANCE`."""
    texts = [*SHORT_PROBE_TEXTS, LONG_PROBE_TEXT.strip()]  # releases before 6 strip every text
    request = json.dumps([[str(directory) for directory in models.values()], texts])
    references = [load_model(directory, device="cpu").encode(texts) for directory in models.values()]
    differences = []
    for version, packages in RELEASES.items():
        environment = install_packages(package_directory / version, [f"sentence-transformers=={version}", *packages])
        output = subprocess.check_output(
            [sys.executable, "-c", ENCODE_PROGRAM], input=request, text=True, env=environment
        )
        for name, expected, actual in zip(models, references, json.loads(output), strict=True):
            if isinstance(actual, str):
                print(f"{version}, {name}: does not load: {actual}", flush=True)
                continue
            differences.append(compute_max_difference(actual, expected) / abs(expected).max())
            print(f"{version}, {name}: differs by {differences[-1]:.1e} relative to the largest component", flush=True)
    return max(differences) <= TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--package-directory", type=Path, help="keeps the installed releases for the next run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        models = {name: resolve_model_directory(name) for name in arguments.models}
        if not models:
            models = export_random_models(Path(temporary_directory))
        return int(not compare_releases(models, arguments.package_directory or Path(temporary_directory, "packages")))


if __name__ == "__main__":
    sys.exit(main())
