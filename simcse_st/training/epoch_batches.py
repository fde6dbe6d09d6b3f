"""The batches of an epoch. Each depends only on the seed, the epoch and its index, so resuming needs no state."""

from collections.abc import Callable

import numpy as np
import torch

from simcse_st.errors import SimCSEError
from simcse_st.packing.batch_layout import Batch


class EpochBatches(torch.utils.data.Dataset[Batch]):
    """One process's shard of each batch of the current epoch.

    Args:
        collate_rows: Builds a batch from row indices and a random generator that is seeded for that batch.
        row_count: The size of the dataset.
        batch_size: The number of rows for each process.
        seed: Seeds the row order and the generators.
        get_epoch: Returns the current epoch.
        rank: This process's index.
        world_size: The number of processes.
        drop_last: If False, the remaining rows form a smaller batch, as far as they divide among the processes. A
            single row forms none: it has no negatives, and its zero loss would still change the weights.

    Raises:
        SimCSEError: If there is no batch.
    """

    def __init__(
        self,
        collate_rows: Callable[[np.ndarray, np.random.Generator], Batch],
        *,
        row_count: int,
        batch_size: int,
        seed: int,
        get_epoch: Callable[[], int],
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = True,
    ) -> None:
        global_batch_size = batch_size * world_size
        self.full_batch_count, remainder = divmod(row_count, global_batch_size)
        self.last_batch_size = 0 if drop_last or remainder < 2 else remainder // world_size
        if not len(self):
            raise SimCSEError(
                f"train_dataset has row_count={row_count}, fewer than one batch of {global_batch_size}; "
                "add rows or lower per_device_train_batch_size"
            )
        self.collate_rows = collate_rows
        self.row_count = row_count
        self.batch_size = batch_size
        self.seed = seed
        self.get_epoch = get_epoch
        self.rank = rank
        self.world_size = world_size
        self._permutation_cache: dict[int, np.ndarray] = {}  # holds only the current epoch

    def __len__(self) -> int:
        return self.full_batch_count + (1 if self.last_batch_size else 0)

    def __getitem__(self, batch_index: int) -> Batch:
        epoch = self.get_epoch()
        if epoch not in self._permutation_cache:
            self._permutation_cache = {epoch: np.random.default_rng([self.seed, epoch]).permutation(self.row_count)}
        shard_size = self.batch_size if batch_index < self.full_batch_count else self.last_batch_size
        start = batch_index * self.world_size * self.batch_size + self.rank * shard_size
        row_indices = self._permutation_cache[epoch][start : start + shard_size]
        return self.collate_rows(row_indices, np.random.default_rng([self.seed, epoch, 1 + start]))
