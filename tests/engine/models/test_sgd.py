"""The SGD trainer and its batches."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine import read_reviews
from engine.core.communicator import Communicator
from engine.core.parameters import Parameters
from engine.data.interactions import Interactions
from engine.data.prepare import prepare_in_process
from engine.data.scale import Scale
from engine.data.statistics import DatasetStatistics
from engine.models.neural.two_step import TwoStep, TwoStepPaper, TwoStepParameters
from engine.training import batches
from engine.training.base import TrainContext
from engine.training.differentiable import TrainingBatch
from engine.training.validation import split_validation_rows
from engine.workflows.worker import compute_statistics, create_shard
from tests.planted import MODEL_CLASSES, generate_planted_reviews

ROW_COUNT = 16


def create_context(user_count, item_count):
    """Two reviews by each of the first 8 users, of the first 4 items."""
    ids, zeros = np.arange(ROW_COUNT, dtype=np.int32), np.zeros(ROW_COUNT)
    ratings = np.random.default_rng(0).normal(size=(ROW_COUNT, 3)).astype(np.float32)
    rows = Interactions(
        ids % 4, ratings, zeros, zeros.astype(np.uint8), zeros + 1, zeros > 0, ids // 2, user_count
    )
    shape = DatasetStatistics(item_count, (Scale(-9, 9, None),) * 3, (0,) * 3, (1,) * 3)
    return TrainContext(rows, shape, Communicator())


def test_steps_that_update_every_row_equal_dense_adam():
    settings, context = TwoStepPaper.Settings(layer_spread=0), create_context(8, 4)
    trainer = TwoStepPaper.create_trainer(settings, context)
    model = TwoStepPaper(settings, context.shape, trainer.get_parameters())
    expected = {key: torch.tensor(array) for key, array in model.stored_arrays.items()}
    optimizer = torch.optim.Adam(
        [tensor.requires_grad_() for tensor in expected.values() if tensor.is_floating_point()]
    )
    batch = TrainingBatch(
        user_indices=torch.tensor(context.rows.user),
        item_indices=torch.tensor(context.rows.item),
        z_scores=torch.tensor(context.rows.values),
        rated_mask=torch.ones(ROW_COUNT, 3),
        user_count=8,
        known_user_mask=torch.ones(ROW_COUNT),
        negative_indices=torch.empty(0),
        phase=0,
        generator=torch.Generator(),
    )
    for epoch in range(3):
        trainer.run_epoch(0, epoch, lambda fraction: None)
        optimizer.zero_grad()
        (model.compute_loss(TwoStepParameters.from_arrays(expected), batch) / ROW_COUNT).backward()
        optimizer.step()
    trained = trainer.get_parameters().to_arrays()
    for key, array in trained.items():
        if not key.endswith("bias"):  # their gradients may cancel, and Adam magnifies the rounding error
            np.testing.assert_allclose(array, expected[key].detach(), atol=1e-5, err_msg=key)
    assert np.abs(trained["item.embedding"] - model.stored_arrays["item.embedding"]).max() > 2e-3


def test_memory_allocated_by_a_step_is_independent_of_table_size():
    def measure_allocated_bytes(table_size):
        trainer = TwoStep.create_trainer(TwoStep.Settings(), create_context(table_size, table_size))
        with torch.profiler.profile(profile_memory=True) as profiler:
            trainer.run_epoch(0, 0, lambda fraction: None)
        return sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())

    assert measure_allocated_bytes(50_000) == pytest.approx(measure_allocated_bytes(10), rel=0.01)


@given(st.lists(st.integers(-1, 5), max_size=30), st.integers(1, 9), st.integers(1, 40), st.data())
def test_an_epoch_covers_each_row_once_with_its_user_and_item(user_ids, step_count, window_rows, data):
    model_class = MODEL_CLASSES[data.draw(st.sampled_from(["vae", "implicit-mf"]))]
    model = model_class(model_class.Settings(hide=0), DatasetStatistics(7, (), (), ()), Parameters())
    users, row_ids = torch.tensor(sorted(user_ids), dtype=torch.int32), torch.arange(len(user_ids))
    rows = batches.DeviceRows(users, row_ids.int() % 7, z_scores=row_ids[:, None].float(), user_count=6)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(batches._WINDOW_ROWS, "cpu", window_rows)
        epoch = list(
            batches.iterate_training_batches(rows, model, step_count, 0, torch.Generator().manual_seed(0))
        )
    covered_rows = []
    for batch_users, batch_items, batch in epoch:
        batch_row_ids = batch.z_scores[:, 0].long()
        user_table = batches.prepend_cold_start_row(batch_users[:, None] + 1, batch.user_count) - 1
        assert user_table[batch.user_indices, 0].equal(users[batch_row_ids].long())
        assert batch.user_count == len(users[batch_row_ids].unique())
        assert batch_items[batch.item_indices].equal(batch_row_ids % 7)
        assert len(batch_items.unique()) == len(batch_items)
        assert len(batch.negative_indices) == model.negative_count
        covered_rows += batch_row_ids.tolist()
    assert len(epoch) == step_count and sorted(covered_rows) == row_ids.tolist()
    user_runs = [user for user in users[covered_rows].unique_consecutive().tolist() if user >= 0]
    assert not model.batches_by_user or len(user_runs) == len(set(user_runs))


@pytest.mark.parametrize(
    "model_class", [cls for cls in MODEL_CLASSES.values() if getattr(cls, "has_device_validation", False)]
)
def test_device_validation_gives_the_errors_of_serving(model_class, monkeypatch):
    monkeypatch.setitem(batches._VALIDATION_BATCH_ROWS, "cpu", 20)
    table = generate_planted_reviews(60, 20).train
    reviews = read_reviews(table.assign(user=table.user.where(table.index % 9 > 0), food=table.food[::2]))
    encoding, loaded = prepare_in_process(reviews, reviews.clean())
    shape = compute_statistics(
        create_shard(encoding, loaded, range(len(encoding.users)), False), Communicator()
    )
    rows, validation_rows = split_validation_rows(TrainContext(loaded.rows, shape, Communicator()), 0.4, 0)
    trainer = model_class.create_trainer(model_class.Settings(), TrainContext(rows, shape, Communicator()))
    compute_errors = trainer.create_validator(validation_rows)
    trainer.run_epoch(0, 0, lambda fraction: None)
    model = model_class(model_class.Settings(), shape, trainer.get_parameters())
    expected = model.compute_validation_errors(rows.to_histories(), validation_rows)
    np.testing.assert_allclose(compute_errors(), expected, atol=1e-4)
