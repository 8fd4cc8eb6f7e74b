"""RecTools' SASRec: `python sasrec.py TRAIN.csv OUTPUT.csv` prints its timings as JSON.

RecTools pins an older NumPy, so this file runs in an environment of its own and imports nothing of multicrit.
"""

import json
import sys
import time
from statistics import median
from typing import Any

import pandas as pd
from pytorch_lightning import Trainer, seed_everything
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import SASRecModel

_EPOCHS = 20


def _create_trainer() -> Any:
    disabled_options = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return Trainer(max_epochs=_EPOCHS, accelerator="cpu", **dict.fromkeys(disabled_options, False))


def main(train_file: str, output_file: str) -> None:
    """Train on `train_file`, and write every user's top 10 to `output_file`."""
    seed_everything(0, verbose=False)
    rows = pd.read_csv(train_file, dtype={"user": str, "item": str})
    columns = {Columns.User: rows.user, Columns.Item: rows.item, Columns.Weight: 1.0}
    interactions = pd.DataFrame(columns | {Columns.Datetime: pd.to_datetime(rows.time, unit="D")})
    model = SASRecModel(
        n_blocks=1,
        n_heads=2,
        n_factors=64,
        session_max_len=15,
        dropout_rate=0.4,
        loss="softmax",
        lr=0.003,
        get_trainer_func=_create_trainer,
    )
    start = time.perf_counter()
    dataset = Dataset.construct(interactions)
    model.fit(dataset)
    fit_seconds, recommend_seconds = time.perf_counter() - start, []
    for _ in range(3):
        start = time.perf_counter()
        recommendations = model.recommend(rows.user.unique(), dataset, k=10, filter_viewed=True)
        recommend_seconds.append(time.perf_counter() - start)
    recommendations.rename(columns={Columns.User: "user", Columns.Item: "item"}).to_csv(
        output_file, index=False
    )
    print(json.dumps({"fit": fit_seconds, "recommend": median(recommend_seconds)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
