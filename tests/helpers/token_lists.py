"""Conversion of `TokenSequences` to lists, for assertions."""

import numpy as np


def to_token_lists(sequences):
    return [token_ids.tolist() for token_ids in np.split(sequences.ids, sequences.starts[1:])]
