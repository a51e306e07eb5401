import functools
import os
import signal
import sys

import pytest

# The tests run side by side, and OpenMP's threads spin while they wait for a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
pytest.register_assert_rewrite("tests.support")


@pytest.fixture(scope="session", autouse=True)
def _private_token_cache(tmp_path_factory):
    """Tokens are cached under XDG_CACHE_HOME. Hub downloads stay where they were, so that they are fetched once."""
    usual = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", f"{usual}/huggingface"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _every_kernel_allowed():
    yield
    if choice := sys.modules.get("meshwright.ops.choice"):
        choice.CHOICE.reset()


@pytest.fixture(autouse=True)
def _stop_signals_restored():
    """`meshwright train` outlives them until its process ends, and some tests call it in this one."""
    from meshwright.launch.signals import STOP_SIGNALS

    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture(scope="session")
def smollm2():
    from meshwright import InputError
    from meshwright.config.files import locate_folder

    try:
        locate_folder(name := "HuggingFaceTB/SmolLM2-135M", ["*.json", "model.safetensors"])
    except InputError as error:
        pytest.skip(str(error))
    return name


@pytest.fixture(scope="session")
def pool():
    from tests.support.pool import RankPool

    ranks = RankPool()
    yield ranks
    ranks.close()


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    """The same for `mixtures.save_mixture`, which also takes wrapped types."""
    from tests.support.mixtures import save_mixture

    return functools.cache(lambda name, **changes: save_mixture(name, tmp_path_factory.mktemp(name), **changes))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """From a name in `oracle.MODELS`, and changes to its config, to a folder that transformers saved."""
    from tests.support.oracle import save_random_model

    return functools.cache(lambda name, **changes: save_random_model(name, tmp_path_factory.mktemp(name), **changes))


@pytest.fixture(scope="session")
def _minio_installed():
    from tests.support.store import NoMinio, find_minio

    try:
        find_minio()
    except NoMinio as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


@pytest.fixture(scope="session")
def minio(_minio_installed, tmp_path_factory):
    from tests.support.store import Minio

    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def bucket(minio, monkeypatch):
    """A new one. This process's environment leads to it, and so does that of the programs which it starts."""
    from tests.support.store import Bucket

    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    return Bucket(minio)
