"""A record of the models that overflow fp16, so that `auto` precision avoids it for them."""

import logging
from weakref import WeakKeyDictionary

from sentence_transformers import SentenceTransformer
from torch import nn

from simcse_st.choices import Precision
from simcse_st.kernels.precision import choose_fallback_precision, choose_precision
from simcse_st.packing.checks import check_fp16

log = logging.getLogger(__name__)

# The key is the first module, which a model shares with its copies that have other prompts.
_HAS_OVERFLOW: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def resolve_precision(model: SentenceTransformer, requested: Precision = "auto") -> Precision:
    """Choose the precision in which a model computes. The first call that could give fp16 for `auto` probes it.

    Args:
        model: The model, on its device.
        requested: The user's choice, which is returned unchanged unless it is `auto`.

    Returns:
        "fp16", "bf16" or "fp32".
    """
    precision = choose_precision(model.device, requested)
    if (requested, precision) != ("auto", "fp16"):
        return precision
    if model[0] not in _HAS_OVERFLOW and check_fp16(model):
        record_overflow(model)
    has_overflow = _HAS_OVERFLOW.setdefault(model[0], False)
    return choose_fallback_precision(model.device) if has_overflow else precision


def record_overflow(model: SentenceTransformer) -> None:
    """Make `auto` precision avoid fp16 for this model from now on.

    Args:
        model: A model whose activations overflowed fp16.
    """
    if not _HAS_OVERFLOW.get(model[0]):
        log.info("The model overflows fp16; falling back to precision=%s.", choose_fallback_precision(model.device))
    _HAS_OVERFLOW[model[0]] = True
