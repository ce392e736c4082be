import pytest

from dawn_dist.runtime.gpu import vendors


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    """With a device at hand, `verify` would run the binaries and not the IR."""
    monkeypatch.setattr(vendors, "find", lambda *_: "these tests use no GPU")


@pytest.fixture(autouse=True, scope="package")
def _triton_settings(tmp_path_factory):
    """Triton would keep its cache in the user's home, and warn that the default for fusion is to change."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        patch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
        yield
