"""Taking the GPU, or saying why a card that is there cannot be used. By itself PyTorch just reports none."""

import os
import re
import shutil
import subprocess
import warnings
from pathlib import Path

import torch

from rewardline.errors import RewardlineError

ROOT = Path("/")
PCI_VENDOR, PCI_DISPLAY_CLASS = "0x10de", "0x03"
ON_PURPOSE = "To run on the CPU, set runtime.device: cpu."


def take_gpu(required: bool) -> torch.device | None:
    """This process's GPU. None if there is no card, or the user has hidden them all."""
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if is_available:
        return _started(torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    if not is_hidden and (sign := _sign_of_a_card()):
        reason = _why_unusable([str(complaint.message) for complaint in complaints])
        raise RewardlineError(
            f"This machine has an NVIDIA card ({sign}) that PyTorch cannot use. {reason} {ON_PURPOSE}"
        )
    if required:
        cause = "CUDA_VISIBLE_DEVICES hides every GPU" if is_hidden else "PyTorch finds no GPU"
        raise RewardlineError(f"runtime.device is cuda, but {cause}. Set it to auto or cpu.")
    return None


def _started(device: torch.device) -> torch.device:
    if device.index >= (count := torch.cuda.device_count()):
        raise RewardlineError(
            f"Each process needs a GPU of its own, and PyTorch sees {count}. Lower runtime.processes."
        )
    try:
        torch.cuda.set_device(device)
        _run_a_kernel(device)
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".") + "."
        if "no kernel image" in reason:
            major, minor = torch.cuda.get_device_capability(device)
            reason = (
                f"Its compute capability is {major}.{minor}, and torch {torch.__version__} was built for "
                f"{', '.join(torch.cuda.get_arch_list())}. Install a build that supports it."
            )
        raise RewardlineError(f"PyTorch cannot use the GPU {device}. {reason} {ON_PURPOSE}") from None
    return device


def _run_a_kernel(device: torch.device) -> None:
    """A card that is too old or too new for this build counts as available until then."""
    torch.ones(1, device=device).item()


def _sign_of_a_card() -> str | None:
    """A driver or its tools may be installed on a machine without a card, so each must name one."""
    for device in sorted(ROOT.glob("sys/bus/pci/devices/*")):
        if _read(device / "vendor") == PCI_VENDOR and _read(device / "class").startswith(PCI_DISPLAY_CLASS):
            return f"PCI device {device.name}"
    for path in (*ROOT.glob("dev/nvidia[0-9]*"), *ROOT.glob("proc/driver/nvidia/gpus/*")):
        return f"/{path.relative_to(ROOT)}"
    listed = re.search(r"^GPU \d+: ([^(\n]+)", _ask_nvidia_smi(), re.MULTILINE)
    return listed[1].strip() if listed else None


def _why_unusable(complaints: list[str]) -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build."
    listing = _ask_nvidia_smi()
    if not any(ROOT.glob("dev/nvidia[0-9]*")) and not listing.startswith("GPU "):
        if any((ROOT / marker).exists() for marker in (".dockerenv", "run/.containerenv")):
            return (
                "The card was not passed to this container. Give the host NVIDIA's driver and container toolkit, "
                "and start the container with --gpus all."
            )
        if not (ROOT / "proc/driver/nvidia").exists():
            return "NVIDIA's driver is not loaded. Install it, or restart the machine if it was just updated."
    said = " ".join(complaints).partition(" (Triggered internally")[0] or _start_error()
    if "too old" in said or "insufficient" in said:
        return (
            f"The driver is too old for CUDA {torch.version.cuda}, which torch {torch.__version__} needs. "
            "Update the driver, or install a build of torch for an older CUDA."
        )
    facts = [f"PyTorch says: {said}"]
    if listing and not listing.startswith("GPU "):
        facts.append(f"nvidia-smi says: {listing.splitlines()[0]}")
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        facts.append(f"CUDA_VISIBLE_DEVICES is {os.environ['CUDA_VISIBLE_DEVICES']}")
    return " ".join(f"{fact.rstrip('. ')}." for fact in facts)


def _start_error() -> str:
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return str(error).strip().partition("\n")[0]
    return "no GPU is available"


def _ask_nvidia_smi() -> str:
    """Its list of cards, or its complaint."""
    program = shutil.which("nvidia-smi")
    if program is None:
        return ""
    try:
        done = subprocess.run([program, "-L"], capture_output=True, text=True, errors="replace", timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return (done.stdout + done.stderr).strip()


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
