import pytest

pytest.importorskip("sb3_pg.zoo")
