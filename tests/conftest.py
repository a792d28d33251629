import gc
import os
import signal
import sys
from pathlib import Path

import cloudpickle
import pytest
import torch
from stand_in_gpu import path_with_hook

from shardwise.launcher.launch import preload

pytest.register_assert_rewrite("rig")
# PyTorch's own optimizer, the reference, imports the compiler; once in the fork server spares each rank two seconds.
preload("torch._dynamo", "torch._inductor.config", "pytest", "rig", "runs", "stand_in_gpu.modes", "stand_in_gpu.nccl")
preload("safetensors.torch", *(f"shardwise.train.objectives.{name}" for name in ("distill", "dpo", "grpo")))
# Tests run side by side, and a thread that spins while it waits for another would keep that one off the cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
torch.set_num_threads(1)
if hasattr(os, "SCHED_BATCH"):  # many ranks share a core, and would otherwise interrupt each other with every message
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
os.environ["PYTHONPATH"] = path_with_hook()
# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command under test would compile the package again
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="run every trainer of the rig on the stand-in GPU")


def pytest_configure(config):
    import rig

    rig.EVERYTHING_ON_THE_STAND_IN = config.getoption("--stand-in")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish():
    # Or a rank that is sent a test's helper would import its whole module, and often transformers with it.
    for name in [name for name in sys.modules if name.startswith("test_")]:
        cloudpickle.register_pickle_by_value(sys.modules[name])
    gc.set_threshold(20_000)
    gc.freeze()  # or each full collection would walk all of PyTorch and transformers


@pytest.fixture
def shared_files():
    """Real files from other projects, which lie beside the checkout on some machines."""
    folder = Path(__file__).parents[2] / "shared" / "files"
    if not folder.is_dir():
        pytest.skip("needs the sample files beside the checkout")
    return folder


@pytest.fixture(scope="session")
def hub_model():
    """The hub id of a small chat model, whose settings and tokenizer have been fetched."""
    from huggingface_hub import snapshot_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        snapshot_download(name, allow_patterns=["*.json"], ignore_patterns=["*/*"])
    except Exception as error:
        pytest.skip(f"needs the Hugging Face hub ({type(error).__name__})")
    return name


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """One for the session, since the ranks inherit their environment from a fork server that starts once."""
    os.environ["SHARDWISE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def browser():
    from browser import chromium

    with chromium() as started:
        yield started
