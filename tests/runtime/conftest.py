import pytest


@pytest.fixture(autouse=True, scope="package")
def unwritten_kv_is_nan():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NEBULASD_POISON_KV", "1")
        yield
