"""Updating trained item posteriors for added and corrected reviews, without retraining."""

from dataclasses import dataclass

import numpy as np

from engine.core.arrays import Array
from engine.models.bayesian.posterior import GaussianPosterior, UserUpdate
from engine.ops.sums import sum_by_group


@dataclass
class ItemMessages:
    """The summed messages from a set of reviews to I items."""

    precision: Array  # (I, D, D) with the users held fixed, as in training
    marginal_precision: Array  # (I, D, D) with the users integrated out
    gradient: Array  # (I, D) of the log-likelihood, at the items' present means

    def add_reviews(self, update: UserUpdate[Array], mask: Array, item_indices: Array) -> None:
        """Add M reviews.

        Args:
            update: their users, folded in.
            mask: (N,) selects them among the reviews of `update`.
            item_indices: (M,) into the I items.
        """
        users, precision = update.matrix.user[mask], update.sites.precision[mask]
        prediction = update.leave_one_out(items_include_reviews=False)
        marginal_precision = 1 / (1 / precision + (prediction.variance - update.item_variance)[mask])
        residual = (update.sites.target - prediction.affinity)[mask]
        outer = update.users.design_outer[users]
        for total, weights, rows in (
            (self.precision, precision, outer),
            (self.marginal_precision, marginal_precision, outer),
            (self.gradient, marginal_precision * residual, update.users.design[users]),
        ):
            total += sum_by_group(item_indices, weights[:, None] * rows, len(total)).reshape(total.shape)


class ItemCavity:
    """The posteriors of I items without their changed reviews, as a quadratic around the trained means."""

    def __init__(self, items: GaussianPosterior[Array], removed: ItemMessages, prior_variance: Array) -> None:
        self._mean, self._gradient = items.mean, -removed.gradient
        # The removed messages are recomputed, not stored, so they may exceed what training added.
        # The precision is therefore bounded below by the prior's.
        scale = np.sqrt(np.outer(prior_variance, prior_variance))
        eigenvalues, basis = np.linalg.eigh((np.linalg.inv(items.covariance) - removed.precision) * scale)
        self._precision = (basis * eigenvalues.clip(min=1)[:, None]) @ basis.swapaxes(1, 2) / scale

    def apply_messages(self, added: ItemMessages, mean: Array) -> GaussianPosterior[Array]:
        """Return the posteriors after a Newton step from the (I, D) `mean` at which `added` was computed."""
        displacement = (mean - self._mean)[:, :, None]
        gradient = (self._gradient + added.gradient)[:, :, None] - self._precision @ displacement
        step = np.linalg.solve(self._precision + added.marginal_precision, gradient)[:, :, 0]
        return GaussianPosterior(mean + step, np.linalg.inv(self._precision + added.precision))
