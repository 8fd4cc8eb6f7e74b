"""Real Ray Data and Ray Train, with two workers."""

import json
import re
import struct
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from engine import InputError, read_reviews, train
from engine.core.communicator import TorchCommunicator
from engine.data.encode import LoadedShard
from engine.data.prepare import prepare_in_process
from engine.models.registry import MODELS
from engine.training import checkpoints
from engine.training.checkpoints import (
    list_checkpoint_files,
    open_checkpoint_storage,
    remove_checkpoints,
    use_checkpoint_storage,
)
from engine.training.progress import ignore
from engine.workflows.config import TrainConfig
from engine.workflows.mailbox import connect_storage, create_mailbox
from engine.workflows.restarts import MAX_LOST_NODES, count_lost_nodes, fit_with_restarts
from engine.workflows.result_parts import PartStore
from engine.workflows.train import train_in_process
from engine.workflows.worker import train_shard
from tests.engine.training.shards import assemble_recommender, split_into_two_shards
from tests.planted import (
    MODEL_CLASSES,
    compute_test_rmse,
    generate_planted_reviews,
    has_same_weights,
    train_quickly,
)

pytestmark = pytest.mark.usefixtures("cluster")


def load_shard(dataset, users, schema):
    return LoadedShard.from_blocks(
        list(dataset.iter_batches(batch_size=None, batch_format="pyarrow")), users, schema
    ).rows


def test_ray_data_gives_the_rows_of_one_process_sharded_by_user(tmp_path):
    from engine.workflows.sharding import shard_reviews

    rows = generate_planted_reviews().train
    parts = [rows[:1500], rows[1500:], rows[:200].assign(overall=1), rows[:90].assign(user=""), rows[:0]]
    for index, part in enumerate(parts):
        part.to_csv(tmp_path / f"{index}.csv", index=False)
    reviews = read_reviews(tmp_path)
    expected, single_shard = prepare_in_process(reviews, reviews.clean())
    all_rows = single_shard.rows
    encoding, datasets = shard_reviews(reviews, 3)
    assert (encoding.schema, encoding.users.ids, encoding.items.ids) == (
        expected.schema,
        expected.users.ids,
        expected.items.ids,
    )
    shards = [
        load_shard(*pair, encoding.schema) for pair in zip(datasets, encoding.split_users(3), strict=True)
    ]
    for name in ("item", "values", "lengths"):
        joined = np.concatenate([getattr(shard.to_histories(), name) for shard in shards])
        np.testing.assert_array_equal(joined, getattr(all_rows.to_histories(), name))
    assert [(shard.user < 0).sum() for shard in shards] == [30, 30, 30]
    assert min(map(len, shards)) > 0.25 * len(all_rows)


def test_bad_input_met_by_ray_data_is_the_same_error(tmp_path):
    (tmp_path / "1.csv").write_text("user,item,overall\na,x,3\n")
    (tmp_path / "2.csv").write_text("user,item,overall\nb,x,4\nc,x,good\n")
    with pytest.raises(InputError, match=r"^\S*2.csv, row 2: 'overall' is 'good', not a number"):
        train_quickly(tmp_path, workers=2)


def create_documented_callback(directory):
    """The one that docs/clusters.md shows."""
    page = (Path(__file__).parents[3] / "docs/clusters.md").read_text()
    exec(re.search(r"```python\n(.*?)\ntrain\(", page, re.DOTALL)[1], names := {"__name__": "example"})
    return names["TensorBoard"](str(directory))


def read_scalars(directory):
    """By tag, the values in TensorBoard's files. A record is a length and an event, each with a checksum."""
    from tensorboardX.proto.event_pb2 import Event

    values = {}
    for data in (path.read_bytes() for path in sorted(directory.iterdir())):
        while data:
            end = 12 + struct.unpack_from("<Q", data)[0]
            for value in Event.FromString(data[12:end]).summary.value:
                values.setdefault(value.tag, []).append(value.simple_value)
            data = data[end + 4 :]
    return values


def test_two_workers_see_different_rows_report_each_epoch_and_agree(trained, caplog, tmp_path):
    import ray.train

    class Pointer(ray.train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            with checkpoint.as_directory() as directory:
                (tmp_path / "files.json").write_text(Path(directory, "files.json").read_text())

    rows, test = generate_planted_reviews().train, generate_planted_reviews().test
    dataset = ray.data.from_pandas([rows[:1000], rows[1000:], rows[5:8]])
    options = {"checkpoints": tmp_path / "checkpoints", "checkpoint_seconds": 0, "progress": False}
    callbacks = [create_documented_callback(tmp_path / "runs"), Pointer()]
    model = train(dataset, "two-step", workers=2, callbacks=callbacks, **options)
    summary, logged = model.describe()["training"], read_scalars(tmp_path / "runs")
    curve = logged["two-step/search-1/validation_rmse"] + logged["two-step/search-2/validation_mae"]
    assert curve == pytest.approx(summary["validation_curve"])
    assert len(losses := logged["two-step/fit-1/loss"]) == summary["epochs"][0] and losses[-1] < losses[0]
    files = json.loads((tmp_path / "files.json").read_text())
    assert [re.search(r"/checkpoints/\w+/\d+-worker(\d)", url)[1] for url in files] == ["0", "1"]
    assert not (tmp_path / "checkpoints").exists()
    first, second = summary["workers"]
    assert "3 rows with a later review" in caplog.text and "row 6 of block 0" in caplog.text
    assert first["rows"] != second["rows"]
    assert first["reviews"] + second["reviews"] == len(rows)
    assert min(first["reviews"], second["reviews"]) > 0.4 * len(rows)
    assert first["shared_weights"] == second["shared_weights"]
    assert compute_test_rmse(model, test) < 1.1 * compute_test_rmse(trained("two-step"), test)
    assert model.users == trained("two-step").users


def test_parts_go_to_storage_or_else_to_the_drivers_disk_and_none_stays(tmp_path):
    part, directory = (
        {"own/a": np.arange(6.0).reshape(2, 3).T, "rows/b": np.zeros((0, 2), np.uint8)},
        str(tmp_path),
    )
    with open_checkpoint_storage(directory, "0" * 20) as storage:
        store = PartStore(mailbox := create_mailbox(), storage)
        locations = [store.put(part, 0), PartStore(mailbox).put({"c": np.ones(9)}, 0)]
        assert f"{directory}/{locations[0]}" in list_checkpoint_files(directory)
        np.testing.assert_equal(store.get(locations[0]), part)
        remove_checkpoints(directory)  # as forgetting a user does
        np.testing.assert_equal(store.get(store.put(part, 1)), part)
        np.testing.assert_equal(store.get(locations[1]), {"c": np.ones(9)})
        assert list_checkpoint_files(directory) == []
    with pytest.raises(KeyboardInterrupt), open_checkpoint_storage(directory, "0" * 20) as storage:
        PartStore(mailbox, storage).put(part, 0)
        raise KeyboardInterrupt
    assert list_checkpoint_files(directory) == []


def test_a_worker_on_another_disk_saves_and_resumes_checkpoints_on_the_drivers(tmp_path, monkeypatch):
    """This process is the worker, and its paths resolve below `worker_disk`. The mailbox's do not."""
    directory, worker_disk, locate = (
        str(tmp_path / "checkpoints"),
        tmp_path / "worker",
        checkpoints.resolve_location,
    )
    config = TrainConfig.from_settings("mf", {"epochs": 3, "validation": 0, "retriever": "popular"})
    config, mailbox = replace(config, checkpoints=directory, checkpoint_seconds=0), create_mailbox()
    reviews, stages = read_reviews(generate_planted_reviews(60, 20).train), []

    def run_worker(watch):
        with open_checkpoint_storage(directory, "0" * 20) as storage, monkeypatch.context() as patch:
            patch.setattr(checkpoints, "resolve_location", lambda url: locate(f"{worker_disk}{url}"))
            with use_checkpoint_storage(connect_storage(storage, mailbox)):
                return train_in_process(config, reviews, reviews.clean(), watch)[1]

    def interrupt(progress):
        if progress.epoch == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_worker(interrupt)
    assert sorted(Path(path).name for path in list_checkpoint_files(directory)) == [
        "2-worker0.safetensors",
        "latest.json",
    ]
    resumed = run_worker(lambda progress: stages.append((progress.stage, progress.epoch)))
    expected = train_in_process(replace(config, checkpoints=None), reviews, reviews.clean())[1]
    assert stages[0] == ("Resuming", 2) and not worker_disk.exists()
    np.testing.assert_equal(
        resumed.user_arrays | resumed.shared_arrays, expected.user_arrays | expected.shared_arrays
    )


@pytest.mark.parametrize(
    ("failures", "succeeds"),
    [
        ("www", True),
        ("wwww", False),
        ("n" * 12, True),
        ("wnnwnnnwnn", True),
        ("wnnwnnnwnnw", False),
        ("n" * (MAX_LOST_NODES + 4), False),
    ],
)
def test_lost_nodes_do_not_use_up_the_restarts_for_worker_failures(failures, succeeds):
    """`failures` has a `w` for each failed worker and an `index` for each lost node, in order."""
    from ray.train import WorkerGroupError

    failure_count = 0

    def fit(max_failures):
        nonlocal failure_count
        failure_count += max_failures + 1
        if failure_count <= len(failures):
            raise WorkerGroupError("failed", {})
        return "model"

    with nullcontext() if succeeds else pytest.raises(WorkerGroupError):
        assert fit_with_restarts(fit, lambda: failures[:failure_count].count("n")) == "model"


def test_a_node_that_is_not_in_the_cluster_counts_as_lost():
    import ray

    assert count_lost_nodes([ray.get_runtime_context().get_node_id(), ray.NodeID.from_random().hex()]) == 1


@pytest.mark.slow
def test_a_run_whose_parts_are_deleted_before_they_are_read_trains_again(tmp_path, monkeypatch, caplog):
    get = PartStore.get
    monkeypatch.setattr(PartStore, "get", lambda *args: remove_checkpoints(str(tmp_path)) or get(*args))
    model = train_quickly(
        generate_planted_reviews().train, retriever="popular", workers=1, checkpoints=tmp_path
    )
    assert "Training again" in caplog.text and has_same_weights(
        model, train_quickly(generate_planted_reviews().train, retriever="popular")
    )


@pytest.fixture(scope="module")
def on_two_workers(cluster, tmp_path_factory):
    """Every model, trained in one Ray Train run to spare a start for each: once in full, then twice briefly
    with all but a few rows on one worker."""
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    reviews = read_reviews(generate_planted_reviews().train)
    encoding, all_rows = prepare_in_process(reviews, reviews.clean())
    rows, runs = all_rows.rows, {}
    for name in MODEL_CLASSES:
        runs[name, "full"] = TrainConfig.from_settings(name), rows.user_count // 2
        runs[name, "uneven"] = runs[name, "again"] = TrainConfig.from_settings(name, {"epochs": 1}), 1

    def run_worker():
        communicator, parts = TorchCommunicator("cpu"), {}
        for key, (config, cut) in runs.items():
            shard = split_into_two_shards(encoding, all_rows, cut)[communicator.rank]
            parts[key] = communicator.all_gather(train_shard(config, shard, communicator, "cpu", ignore))
        return parts

    run_config = RunConfig(storage_path=str(tmp_path_factory.mktemp("train")))
    parts = (
        TorchTrainer(run_worker, scaling_config=ScalingConfig(num_workers=2), run_config=run_config)
        .fit()
        .return_value
    )
    return {key: assemble_recommender(runs[key][0], encoding, parts[key]) for key in runs}


@pytest.mark.parametrize("name", MODEL_CLASSES)
@pytest.mark.slow
def test_every_model_trains_on_two_workers(on_two_workers, trained, name):
    model, test = on_two_workers[name, "full"], generate_planted_reviews().test
    for run in ("full", "uneven"):
        workers = on_two_workers[name, run].describe()["training"]["workers"]
        assert workers[0]["shared_weights"] == workers[1]["shared_weights"]
    assert has_same_weights(on_two_workers[name, "uneven"], on_two_workers[name, "again"])
    if name in MODELS:
        assert compute_test_rmse(model, test) < 1.15 * compute_test_rmse(trained(name), test)
    recommendations = model.recommend(model.users, k=3)
    if name == "popular":
        assert recommendations.equals(trained(name).recommend(model.users, k=3))
    else:  # items of the user's own planted taste are equally likely, so their order is not compared
        assert (
            recommendations.user.str[1:].astype(int) % 2 == recommendations.item.str[1:].astype(int) % 2
        ).mean() > 0.75
