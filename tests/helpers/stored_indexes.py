"""Read an index's files without simcse_st, as a reference for its migrations."""

import json
from contextlib import closing

import apsw
import numpy as np


def read_stored_documents(index_directory):
    """Return (id, text, the embeddings of its passages) for each document."""
    manifest = json.loads((index_directory / "index.json").read_text())
    if manifest["format_version"] == 1:
        generation = manifest["generation"]
        lines = (index_directory / f"texts-{generation}.jsonl").read_text().splitlines()
        embeddings = np.fromfile(index_directory / f"vectors-{generation}.f32", "<f4").reshape(len(lines), 1, -1)
        return [(*json.loads(line), embedding) for line, embedding in zip(lines, embeddings, strict=True)]
    database_path = index_directory / f"{manifest['store']}.sqlite"
    with closing(apsw.Connection(str(database_path), apsw.SQLITE_OPEN_READONLY)) as database:
        document_numbers = np.array(database.execute("SELECT document FROM passages ORDER BY row").fetchall()).ravel()
        rows = database.execute("SELECT number, id, text FROM documents WHERE text NOT NULL").fetchall()
    embeddings = np.fromfile(database_path.with_suffix(".f32"), "<f4", offset=64).reshape(len(document_numbers), -1)
    return [
        (document_id.decode(), text.decode(), embeddings[document_numbers == number])
        for number, document_id, text in rows
    ]
