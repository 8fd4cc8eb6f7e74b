"""Ray still honours what keeps it from contacting the outside. Mocks stand in for each contact."""

import asyncio
import os
import subprocess
import sys
from unittest.mock import AsyncMock, patch

import pytest

from engine.core.isolation import LOOPBACK_ENVIRONMENT, mirror_home

_ADDRESS = """
import ray
from unittest.mock import patch
with patch("ray._private.services.node_ip_address_from_perspective", return_value="searched"):
    print(ray.util.get_node_ip_address())
"""


def test_ray_takes_loopback_without_searching_for_its_address():
    result = subprocess.run(
        [sys.executable, "-c", _ADDRESS],
        env=os.environ | LOOPBACK_ENVIRONMENT,
        capture_output=True,
        text=True,
    )
    assert result.stdout.strip() in ("127.0.0.1", "::1"), result.stderr


@pytest.mark.parametrize("marked", [False, True])
def test_ray_probes_for_a_cloud_only_in_an_unmarked_home(tmp_path, monkeypatch, marked):
    from ray.dashboard.modules.usage_stats.usage_stats_head import UsageStatsHead

    monkeypatch.setenv("HOME", mirror_home(tmp_path) if marked else str(tmp_path))
    with (
        patch("ray._common.usage.usage_lib.get_cloud_from_metadata_requests") as probe,
        patch("socket.socket.connect", side_effect=OSError) as connect,
    ):
        asyncio.run(UsageStatsHead.run(AsyncMock(usage_stats_enabled=False)))
    assert (probe.called, connect.called) == (not marked, False)
