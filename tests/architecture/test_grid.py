import pytest

from keras_scaled.architecture.grid import search_grid
from keras_scaled.architecture.spec import Spec


def test_b0_grid_matches_independent_count():
    grid = search_grid(Spec(), 0.05)
    # An independent count gave about 108 triples, 65 networks and 21 within the band.
    assert (grid.triple_count, grid.network_count, len(grid.candidates)) == pytest.approx(
        (108, 65, 21), 0.05
    )
    assert grid.band == 0.05


def test_band_widens_until_it_holds_min_networks():
    grid = search_grid(Spec("resnet", depth=20), 0.05)
    deviations = [abs(candidate.macs / grid.paper.macs - 1) for candidate in grid.candidates]
    assert 0.05 < max(deviations) <= grid.band
    assert sum(deviation <= grid.band - 0.01 for deviation in deviations) < 12 <= len(deviations)


def test_triples_exceeding_max_blocks_are_omitted():
    grid = search_grid(Spec("resnet", depth=1202), 0.1)
    # The baseline has 600 blocks, and the limit is 1,000.
    assert len(grid.candidates) > 1
    assert all(600 * candidate.triple[0] <= 1000 for candidate in grid.candidates)
