import pytest


@pytest.fixture(scope="session")
def device():
    """Every test here asks for this, and so is skipped where there is no card."""
    import torch

    if not torch.cuda.is_available():
        pytest.skip(f"needs a CUDA device, and torch {torch.__version__} sees none")
    return "cuda"
