import pytest


@pytest.fixture
def recorded_models():
    """What ``RecordSettings`` has seen in this test."""
    records = pytest.importorskip("tests.zoo.helpers").RecordSettings.records
    yield records
    records.clear()
