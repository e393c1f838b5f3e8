"""These tests also run on a bare GPU host, so they use nothing but torch, transformers and pytest."""

import pytest

from sweeper.engines.packed import compilation


@pytest.fixture(scope="package", autouse=True)
def unfused():
    """Building kernels for every family would take a GPU many minutes. The `fused` cases do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compilation, "DEVICES", set())
        yield
