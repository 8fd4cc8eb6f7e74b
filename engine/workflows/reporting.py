"""A Ray Train worker's reports to the driver's progress bars, and to Ray Train."""

import json
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ray
import ray.train

from engine.training.progress import EpochReport, Progress
from engine.workflows.mailbox import PROGRESS_SECONDS


class WorkerReporter:
    def __init__(self, mailbox: Any, run_directory: Path) -> None:
        """`run_directory` is Ray Train's own, on the driver's disk."""
        self._mailbox, self._run_directory, self._last_sent_at = mailbox, run_directory, 0.0
        self._is_rank_zero = ray.train.get_context().get_world_rank() == 0
        self._sender, self._reports = ThreadPoolExecutor(1), list[Future[None]]()

    def report_progress(self, progress: Progress) -> None:
        """Send `progress` to the driver, from worker 0 and at a limited rate."""
        if self._is_rank_zero and (
            progress.fraction_complete == 1 or time.monotonic() - self._last_sent_at > PROGRESS_SECONDS
        ):
            self._mailbox.add_progress.remote(progress)
            self._last_sent_at = time.monotonic()

    def report_epoch(self, epoch: EpochReport) -> None:
        """Send `epoch` to Ray Train in the background, since a poll can take longer than an epoch.

        Training waits only for a report with a checkpoint, because the next checkpoint replaces its files.
        """
        self._reports.append(self._sender.submit(self._send, epoch))
        if epoch.checkpoint:
            self.flush()

    def flush(self) -> None:
        """Wait until Ray Train has every report. All workers must call it."""
        while self._reports:
            self._reports.pop(0).result()

    def _send(self, epoch: EpochReport) -> None:
        """Ray Train's checkpoint is a pointer to ours. A copy would hold users where `forget` never looks."""
        checkpoint = None
        if self._is_rank_zero and epoch.checkpoint:
            directory = self._run_directory / f"checkpoint-{time.time_ns()}"
            ray.get(self._mailbox.write_file.remote(directory / "files.json", json.dumps(epoch.checkpoint)))
            checkpoint = ray.train.Checkpoint.from_directory(directory)
        ray.train.report(
            epoch.metrics, checkpoint, checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD
        )
