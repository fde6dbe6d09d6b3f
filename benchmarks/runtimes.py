"""Run ONNX exports in transformers.js, fastembed and model2vec, and compare them with sentence-transformers.

python benchmarks/runtimes.py my-export other-export

Each argument is a directory written by `simcse-st export --onnx`. Node.js and npm must be installed.
The exit status is 1 if a runtime loads a model and gives different embeddings.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from old_versions import REQUESTS_PACKAGES, install_packages

from simcse_st.models.loading import load_model
from simcse_st.models.probes import LONG_PROBE_TEXT, PROBE_TOLERANCE, SHORT_PROBE_TEXTS, compute_max_difference

PYTHON_PACKAGES = [
    "fastembed==0.10.2",
    "model2vec==0.13.0",
    "model2vec-rs",
    "loguru",
    "mmh3",
    "py-rust-stemmers",
    *REQUESTS_PACKAGES,
]
NODE_PACKAGE = "@huggingface/transformers@4.4.0"
# Each program reads [directory, texts], and prints {runtime: embeddings or an error message}.
PYTHON_PROGRAM = """
import json, sys
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from model2vec import StaticModel
directory, texts = json.load(sys.stdin)

def encode_fastembed(pooling):
    name = f"local/{pooling}"
    TextEmbedding.add_custom_model(name, PoolingType[pooling], False, ModelSource(hf=name), dim=0)
    return TextEmbedding(name, specific_model_path=directory, local_files_only=True, threads=1).embed(texts)

results = {}
for runtime, encode in {
    "fastembed, mean": lambda: encode_fastembed("MEAN"),
    "fastembed, cls": lambda: encode_fastembed("CLS"),
    "model2vec": lambda: StaticModel.from_pretrained(directory).encode(texts),
}.items():
    try:
        results[runtime] = [embedding.tolist() for embedding in encode()]
    except Exception as error:
        results[runtime] = repr(error)
print(json.dumps(results))
"""
NODE_PROGRAM = """
import { readFileSync } from "node:fs";
import { env, pipeline } from "@huggingface/transformers";
env.allowRemoteModels = false;
const [directory, texts] = JSON.parse(readFileSync(0, "utf8"));
const results = {};
for (const pooling of ["mean", "cls"]) {
  try {
    const extractor = await pipeline("feature-extraction", directory, { dtype: "fp32", local_files_only: true });
    results[`transformers.js, ${pooling}`] = (await extractor(texts, { pooling })).tolist();
  } catch (error) {
    results[`transformers.js, ${pooling}`] = String(error);
  }
}
console.log(JSON.stringify(results));
"""


def compare_runtimes(export_directory: Path, environment: dict[str, str], node_directory: Path) -> bool:
    """Print one line for each runtime. Return whether all that loaded the model are within `PROBE_TOLERANCE`."""
    model = load_model(export_directory, device="cpu")
    texts = [*SHORT_PROBE_TEXTS, LONG_PROBE_TEXT]
    expected = model.encode(texts)
    scale = np.linalg.norm(expected, axis=1, keepdims=True).clip(min=1)
    prompt = model.prompts.get(model.default_prompt_name) or ""
    request = json.dumps([str(export_directory.resolve()), [prompt + text for text in texts]])
    results: dict[str, str | list[list[float]]] = {}
    for command in ([sys.executable, "-c", PYTHON_PROGRAM], ["node", "--input-type=module", "-e", NODE_PROGRAM]):
        output = subprocess.check_output(command, input=request, text=True, env=environment, cwd=node_directory)
        results |= json.loads(output.splitlines()[-1])
    is_equal = True
    for runtime, actual in results.items():
        if isinstance(actual, str):
            print(f"{export_directory}, {runtime}: fails: {actual[:80]}", flush=True)
            continue
        differences = [
            compute_max_difference(row / norm, reference / norm)
            for row, reference, norm in zip(actual, expected, scale, strict=True)
        ]
        is_equal &= max(differences) <= PROBE_TOLERANCE
        summary = f"{max(differences[:-1]):.0e} on short texts, {differences[-1]:.0e} on a truncated one"
        print(f"{export_directory}, {runtime}: differs by {summary}", flush=True)
    return is_equal


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exports", nargs="+", type=Path)
    parser.add_argument("--package-directory", type=Path, help="keeps the installed runtimes for the next run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        package_directory = (arguments.package_directory or Path(temporary_directory)).resolve()
        environment = install_packages(package_directory / "python", PYTHON_PACKAGES)
        node_directory = package_directory / "node"
        if not node_directory.exists():
            subprocess.run(["npm", "install", "--ignore-scripts", "--prefix", node_directory, NODE_PACKAGE], check=True)
        outcomes = [compare_runtimes(directory, environment, node_directory) for directory in arguments.exports]
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
