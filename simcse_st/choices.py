"""The allowed values of settings. They are apart from `recipes`, whose import would slow down keyword search."""

from typing import Literal

PoolingMode = Literal["cls", "mean", "max", "cls_mlp", "cls_mlp_keep", "first_last", "mask", "own"]
StockPooling = Literal["cls", "mean", "max", "lasttoken"]
Head = Literal["none", "mlp", "batchnorm"]
ViewKind = Literal["dropout", "same-mask", "altered", "altered-in-order"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
CodePath = Literal["auto", "graphs", "packed", "plain"]
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]
Backend = Literal["auto", "torch"]
Threshold = Literal["auto", "none"] | float

# The recipe fields that `publish` may override.
CARD_FIELDS = ("authors", "description", "language", "license", "data_name", "card_template")
