"""A card that PyTorch cannot use stops the run with the reason. Cards, drivers and builds are fakes."""

import warnings
from pathlib import Path

import pytest
import torch
from ruamel.yaml import YAML

from rewardline.engine import hardware, nvidia
from rewardline.errors import RewardlineError

PCI = {"sys/bus/pci/devices/0000:01:00.0/vendor": "0x10de\n", "sys/bus/pci/devices/0000:01:00.0/class": "0x030200\n"}
DRIVER = {"proc/driver/nvidia/gpus/0000:01:00.0/information": ""}
NODE = {"dev/nvidia0": ""}


def nvidia_smi(says):
    return {"bin/nvidia-smi": f"#!/bin/sh\necho '{says}'\n"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(nvidia, "ROOT", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def make(files, cuda="13.0", warning=None):
        def is_available():
            if warning:
                warnings.warn(warning, stacklevel=1)
            return False

        def init():
            raise RuntimeError("No CUDA GPUs are available")

        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
            (tmp_path / name).chmod(0o755)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "init", init)

    return make


@pytest.mark.parametrize(
    ("files", "sign"),
    [
        (PCI, "PCI device 0000:01:00.0"),
        (DRIVER, "/proc/driver/nvidia"),
        (NODE, "/dev/nvidia0"),
        (nvidia_smi("GPU 0: NVIDIA L4 (UUID: GPU-1)"), "NVIDIA L4"),
    ],
)
def test_a_cpu_build_stops_on_any_sign_of_a_card(machine, files, sign):
    machine(files, cuda=None)
    with pytest.raises(RewardlineError, match=f"{sign}.*built without CUDA.*runtime.device: cpu"):
        hardware.detect()
    assert not hardware.detect("cpu").is_gpu


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("files", "warning", "reason"),
    [
        (PCI, None, "driver is not loaded"),
        (PCI | DRIVER | {".dockerenv": ""}, None, "not passed to this container"),
        (DRIVER | NODE, "CUDA initialization: The NVIDIA driver on your system is too old", "too old for CUDA 13.0"),
        (DRIVER | NODE, "CUDA initialization: CUDA unknown error", "PyTorch says: .*unknown error"),
        (DRIVER | NODE | nvidia_smi("Driver/library version mismatch"), None, "nvidia-smi says: .*mismatch"),
    ],
)
def test_the_reason_is_named(machine, device, files, warning, reason):
    machine(files, warning=warning)
    with pytest.raises(RewardlineError, match=reason):
        hardware.detect(device)


@pytest.mark.parametrize(
    "files",
    [
        {},
        nvidia_smi("NVIDIA-SMI has failed because it could not communicate with the NVIDIA driver."),
        {"dev/nvidiactl": "", "proc/driver/nvidia/version": ""},
        PCI | {"sys/bus/pci/devices/0000:01:00.0/class": "0x060400\n"},
        PCI | {"sys/bus/pci/devices/0000:01:00.0/vendor": "0x8086\n"},
    ],
)
def test_without_a_card_the_cpu_is_taken(machine, files):
    machine(files)
    assert not hardware.detect().is_gpu
    with pytest.raises(RewardlineError, match="finds no GPU"):
        hardware.detect("cuda")


def test_hiding_every_card_is_a_choice_and_naming_a_wrong_one_is_not(machine, monkeypatch):
    machine(PCI | DRIVER | NODE)
    for hidden in ("", "-1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        assert not hardware.detect().is_gpu
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    with pytest.raises(RewardlineError, match="CUDA_VISIBLE_DEVICES is 7"):
        hardware.detect()


@pytest.fixture
def one_card(monkeypatch):
    answers = {"is_available": True, "device_count": 1, "set_device": None, "is_bf16_supported": True}
    answers |= {"get_device_capability": (6, 1), "get_arch_list": ["sm_75", "sm_90"]}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    monkeypatch.setattr(nvidia, "_run_a_kernel", lambda _: None)


def test_a_card_that_works_is_taken_by_one_process(one_card, monkeypatch):
    assert hardware.detect() == hardware.Hardware(torch.device("cuda", 0), torch.bfloat16)
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(RewardlineError, match=r"Lower runtime\.processes"):
        hardware.detect()


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        ("CUDA error: no kernel image is available for execution on the device\nMore", "capability is 6.1.*sm_75"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "busy or unavailable"),
    ],
)
def test_a_card_that_runs_no_kernel_is_refused(one_card, monkeypatch, error, reason):
    def fail(_device):
        raise RuntimeError(error)

    monkeypatch.setattr(nvidia, "_run_a_kernel", fail)
    with pytest.raises(RewardlineError, match=reason):
        hardware.detect()


def test_compose_passes_the_gpu_and_the_token():
    root = Path(__file__).parents[1]
    usual, cpu = (YAML().load(root / name)["services"]["scheduler"] for name in ("compose.yaml", "compose.cpu.yaml"))
    (device,) = usual["deploy"]["resources"]["reservations"]["devices"]
    assert (device["driver"], device["capabilities"]) == ("nvidia", ["gpu"])
    assert "HF_TOKEN" in usual["environment"]
    assert str(cpu["deploy"].tag) == "!reset" and cpu["environment"]["CUDA_VISIBLE_DEVICES"] == ""
