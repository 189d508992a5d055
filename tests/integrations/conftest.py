import pytest

from tilesieve import masks


@pytest.fixture
def prepared_masks(monkeypatch):
    """Collects every mask that is prepared during the test."""
    prepared, intervals = [], masks.intervals

    def recording(*arguments, **options):
        prepared.append(intervals(*arguments, **options))
        return prepared[-1]

    monkeypatch.setattr(masks, "intervals", recording)
    return prepared
