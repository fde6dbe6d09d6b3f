"""Index a copy of a documentation tree, then edit, delete, rename and damage files, and check the updated index.

python benchmarks/documents.py TREE --pdf FILE [FILE ...]
"""

import argparse
import logging
import shutil
import tempfile
from pathlib import Path

import numpy as np
from intents import BASE_MODEL

from simcse_st import Index
from simcse_st.data.readers import read_documents
from simcse_st.retrieval.outline import Outline
from simcse_st.retrieval.store.database import DocumentRecord
from simcse_st.retrieval.store.directory import IndexDirectory

NEW_SENTENCE = "The spare key of the server room lies under the green flowerpot beside the second door."
SAMPLE_SIZE = 30


def read_stored_documents(index: Index) -> dict[str, DocumentRecord]:
    return {record.id: record for record in IndexDirectory(index.directory).read_documents()[0]}


def check_index(index: Index, tree: Path, retained_texts: dict[str, str]) -> None:
    """Compare the index with the tree's files. `retained_texts` are those of the files that were damaged."""
    rows = read_documents(tree)
    file_count = sum(path.is_symlink() or not path.is_dir() for path in tree.rglob("*"))
    skipped_count = sum(rows.info.skipped.values())
    print(f"{file_count} files = {len(rows.table)} read + {skipped_count} skipped: {rows.info.skipped}")
    assert file_count == len(rows.table) + skipped_count
    documents = read_stored_documents(index)
    expected_texts = dict(zip(rows.table["id"][:], rows.table["text"][:], strict=True)) | retained_texts
    assert {record.id: record.text for record in documents.values()} == expected_texts

    passages = []
    stray_count = 0
    for record in documents.values():
        outline = Outline(record.text)
        passages += [record.text[start:stop] for start, stop in record.spans]
        stray_count += sum(outline.is_stray(*span) for span in record.spans) if len(record.spans) > 1 else 0
    sample = np.random.default_rng(0).choice(len(passages), SAMPLE_SIZE)
    results = index.search_many([passages[row] for row in sample], 1, mode="vectors", passages=True)
    found_count = sum(hits[0]["score"] > 0.9999 for hits in results)
    print(f"{len(passages)} chunks, {stray_count} stray; {found_count} of {SAMPLE_SIZE} sampled ones find themselves")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path)
    parser.add_argument("--pdf", type=Path, nargs="+", required=True)
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    with tempfile.TemporaryDirectory() as directory:
        tree = shutil.copytree(arguments.tree, Path(directory, "tree"), symlinks=True)
        pdf_paths = [Path(shutil.copy(path, tree)) for path in arguments.pdf]
        index = Index(Path(directory, "index"), BASE_MODEL)
        index.add_source(tree)
        check_index(index, tree, {})

        text_ids = [file_id for file_id in index.list_ids() if file_id.endswith((".md", ".rst", ".txt"))]
        edited_id, deleted_id, renamed_id = map(str, np.random.default_rng(0).choice(text_ids, 3, replace=False))
        (tree / edited_id).write_bytes((tree / edited_id).read_bytes() + f"\n\n# Keys\n\n{NEW_SENTENCE}\n".encode())
        (tree / deleted_id).unlink()
        (tree / renamed_id).rename(tree / "renamed.md")
        damaged_id = pdf_paths[0].name
        retained_texts = {damaged_id: read_stored_documents(index)[damaged_id].text}
        pdf_paths[0].write_bytes(b"damaged")
        index.add_source(tree, update=True)
        print(index.last_changes)
        check_index(index, tree, retained_texts)
        (hit,) = index.search("where is the spare key?", 1, passages=True)
        print(f"the new sentence is the top hit: {hit['id'] == edited_id}, under the heading {hit['heading']!r}")


if __name__ == "__main__":
    main()
