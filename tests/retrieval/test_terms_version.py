"""An index survives an upgrade of the stemmer."""

import json

from simcse_st import Index, index
from simcse_st.retrieval import keywords, stemming


def test_remove_rebuilds_keywords_after_stemmer_upgrade(encoder_paths, tmp_path, monkeypatch):
    with monkeypatch.context() as old_library:
        old_library.setattr(stemming.Stemmer, "version", lambda: "0.1")
        old_library.setattr(keywords, "_hash_passage_word", lambda word, languages: (keywords._hash_keyword(word),))
        index(encoder_paths["bert"], ["Die Rechnungen fehlen.", "Die Rechnungen sind falsch."], tmp_path)
    search_index = Index(tmp_path)
    search_index.remove(["1"])
    assert [hit["id"] for hit in search_index.search("Rechnung", mode="keywords")] == ["2"]
    assert json.loads((tmp_path / "index.json").read_text())["terms_version"] == keywords.get_terms_version()
