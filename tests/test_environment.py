import subprocess
import sys
import types

import pytest

from perflab import environment
from perflab.environment import Gpu


@pytest.fixture
def two_gpus(monkeypatch):
    class NVMLError(Exception):
        pass

    def unsupported(handle):
        raise NVMLError

    driver = types.SimpleNamespace(
        NVMLError=NVMLError,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetName=lambda handle: "AB"[handle],
        nvmlDeviceGetUUID=lambda handle: f"GPU-{handle}abc",
        nvmlSystemGetDriverVersion=lambda: "580",
        nvmlDeviceGetMemoryInfo=unsupported,
        nvmlDeviceGetMaxPcieLinkGeneration=lambda handle: 5,
        nvmlDeviceGetCurrPcieLinkWidth=lambda handle: 16,
    )
    if sys.platform == "linux":
        import pynvml

        assert set(vars(driver)) <= set(dir(pynvml))
    monkeypatch.setitem(sys.modules, "pynvml", driver)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("visible", "names"),
    [
        (None, "AB"),
        ("", ""),
        ("-1", ""),
        ("1", "B"),
        ("1, 0", "BA"),
        ("0,7,1", "A"),
        ("GPU-1a", "B"),
    ],
)
def test_only_visible_gpus_count(two_gpus, monkeypatch, visible, names):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert environment.gpus() == [Gpu(name, None, "580", 5, 16) for name in names]


@pytest.mark.parametrize(("generation", "rate"), [(3, 15.75), (4, 31.51), (5, 63.02), (None, None)])
def test_line_rates(generation, rate):
    assert Gpu("", 0, "", generation, 16).line_rate_gb_s == pytest.approx(rate, abs=0.01)


def test_only_tracked_changes_make_a_tree_dirty(tmp_path):
    assert environment.git_state(tmp_path) is None
    (tmp_path / "code.py").write_text("1")
    for command in (["init"], ["add", "."], ["commit", "-m", "First"]):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        subprocess.run(["git", *identity, *command], cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "result.json").write_text("{}")
    assert not environment.git_state(tmp_path).dirty
    (tmp_path / "code.py").write_text("2")
    assert environment.git_state(tmp_path).dirty
