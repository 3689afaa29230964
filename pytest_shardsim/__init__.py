"""The `shardsim_cluster` fixture.

pytest loads this in every project, so it lies outside shardsim and imports it only when used.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_shardsim.cluster import Cluster


@pytest.fixture(scope="session")
def _shardsim_warm() -> None:
    from pytest_shardsim.cluster import warm_up

    warm_up()


@pytest.fixture
def shardsim_cluster(_shardsim_warm: None) -> Iterator["Cluster"]:
    """Emulated devices on Ray actors, started once for all tests."""
    from pytest_shardsim.cluster import lent

    with lent() as cluster:
        yield cluster
