"""The ranker's settings and random streams."""

from pydantic import Field

from engine.training.base import RandomStream, Settings

_FINE_RANK_FACTOR = 8
_MIN_ITEMS_PER_DIMENSION = 64
_MAX_EMBEDDING_ENTRIES = 40_000_000


class RankerSettings(Settings):
    neighbours: int = Field(100, ge=1, le=2000, description="Entries kept per item in each sparse table")
    budget: int = Field(5000, ge=1, le=2**30, description="Entries of each sparse table read per history")
    rank: int = Field(64, ge=1, le=1024, description="Dimension of the item embeddings")
    ease_block: int = Field(2000, ge=20, le=30_000, description="Items in each block that EASE inverts")
    ease_ridge: float = Field(10, gt=0, description="EASE's L2 penalty, relative to the mean Gram diagonal")
    held_out: float = Field(0.12, gt=0, le=0.5, description="Fraction of interactions held out as targets")
    examples: int = Field(30_000, ge=1, description="Maximum number of training examples in a fold")
    folds: int = Field(3, ge=1, le=10, description="Maximum number of folds, while examples are scarce")
    least_gain: float = Field(
        0.003, ge=0, description="Minimum mean log-likelihood gain to keep a feature group or the network"
    )
    hidden: int = Field(32, ge=0, le=512, description="Hidden units of the network; 0 for a linear ranker")
    passes: int = Field(10, ge=1, description="Training epochs of the network")
    shortlist_recall: float = Field(
        0.97, gt=0, le=1, description="Minimum fraction of the top ten that the shortlist must contain"
    )

    def compute_fine_rank(self, item_count: int) -> int:
        """Return the rank of the `fine_` embeddings for `item_count` items, or 0 if it would be too low."""
        max_rank = _FINE_RANK_FACTOR * self.rank
        rank = min(
            max_rank, item_count // _MIN_ITEMS_PER_DIMENSION, _MAX_EMBEDDING_ENTRIES // max(item_count, 1)
        )
        return rank if 2 * rank >= max_rank else 0


class RankerStream(RandomStream):
    """The ranker uses `MatrixStream` too, so these values differ from its values."""

    HOLDOUT = 6
    QUERIES = 7
    NEGATIVES = 8
    FOLD_SEED = 9
    SHORTLIST_USERS = 10
    EASE_CLUSTERS = 12
    BASKET_ORDER = 13
    COLD_START_ITEMS = 14
    NETWORK_SPLIT = 15
    NETWORK_INITIALIZATION = 16
    NETWORK_BATCHES = 17
