"""SimCSE's loss for pairs that are sampled from labeled texts."""

from torch import Tensor

from simcse_st.losses.infonce import build_equality_mask, compute_info_nce
from simcse_st.losses.simcse import SimCSELoss
from simcse_st.modules.heads import all_gather_rows


class ClassLoss(SimCSELoss):
    """InfoNCE on same-class pairs, in which the other pairs of an anchor's class are not its negatives.

    The dataset has the columns anchor, positive and label, which is the pair's class id.
    """

    def compute_loss_from_logits(self, logits: Tensor, excluded: Tensor, labels: Tensor | None) -> Tensor:
        """Compute the scalar loss, with the candidates of each anchor's class masked.

        Args:
            logits: Scaled similarities between the anchors and the positives of all ranks [pair_count, pair_count].
            excluded: A boolean mask of the candidates that are already excluded as negatives.
            labels: The class ids of this rank's pairs [batch_size].
        """
        assert labels is not None
        class_ids = all_gather_rows(labels)
        return compute_info_nce(logits, excluded | build_equality_mask(class_ids, class_ids))
