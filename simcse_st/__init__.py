"""Fine-tune, evaluate and publish sentence-transformers embedding models.

The names below are imported on first use, so that `simcse-st --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # type checkers cannot follow `__getattr__`
    from simcse_st.commands.corpus import cluster as cluster
    from simcse_st.commands.corpus import deduplicate as deduplicate
    from simcse_st.commands.evaluation import evaluate as evaluate
    from simcse_st.commands.evaluation import report as report
    from simcse_st.commands.publishing import export as export
    from simcse_st.commands.publishing import publish as publish
    from simcse_st.commands.search import classify as classify
    from simcse_st.commands.search import encode as encode
    from simcse_st.commands.search import index as index
    from simcse_st.commands.search import remove as remove
    from simcse_st.commands.search import search as search
    from simcse_st.commands.serving import serve as serve
    from simcse_st.commands.training import sweep as sweep
    from simcse_st.commands.training import train as train
    from simcse_st.encoding.bulk_encoder import BulkEncoder as BulkEncoder
    from simcse_st.errors import SimCSEError as SimCSEError
    from simcse_st.evaluation.classification import LabelEvaluator as LabelEvaluator
    from simcse_st.evaluation.matching import MatchingEvaluator as MatchingEvaluator
    from simcse_st.evaluation.sts import STSBEvaluator as STSBEvaluator
    from simcse_st.losses.clip import ClipLoss as ClipLoss
    from simcse_st.losses.simcse import SimCSELoss as SimCSELoss
    from simcse_st.modules.pooling import SimCSEPooling as SimCSEPooling
    from simcse_st.retrieval.index import Index as Index
    from simcse_st.retrieval.routing import Classifier as Classifier
    from simcse_st.runs import load_run as load_run
    from simcse_st.training.best_weights import KeepBest as KeepBest
    from simcse_st.training.trainer import SimCSETrainer as SimCSETrainer

_LAZY_IMPORTS = {
    "BulkEncoder": "encoding.bulk_encoder",
    "Classifier": "retrieval.routing",
    "ClipLoss": "losses.clip",
    "Index": "retrieval.index",
    "KeepBest": "training.best_weights",
    "LabelEvaluator": "evaluation.classification",
    "MatchingEvaluator": "evaluation.matching",
    "STSBEvaluator": "evaluation.sts",
    "SimCSEError": "errors",
    "SimCSELoss": "losses.simcse",
    "SimCSEPooling": "modules.pooling",
    "SimCSETrainer": "training.trainer",
    "classify": "commands.search",
    "cluster": "commands.corpus",
    "deduplicate": "commands.corpus",
    "encode": "commands.search",
    "evaluate": "commands.evaluation",
    "export": "commands.publishing",
    "index": "commands.search",
    "load_run": "runs",
    "publish": "commands.publishing",
    "remove": "commands.search",
    "report": "commands.evaluation",
    "search": "commands.search",
    "serve": "commands.serving",
    "sweep": "commands.training",
    "train": "commands.training",
}
__all__ = list(_LAZY_IMPORTS)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from importlib.metadata import version  # slow to import

        return version("simcse-st")
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_IMPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
