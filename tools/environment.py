"""Make the checkout's .venv and install the package into it, unless that is already done.

`./run` and `./test` call this. It writes only to standard error, and needs only Python itself.
CRE_TORCH_INDEX names a mirror of PyTorch's CPU index.
"""

import argparse
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from configparser import ConfigParser
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
TORCH = "torch==2.13.0"
CPU_INDEX = os.environ.get("CRE_TORCH_INDEX", "https://download.pytorch.org/whl/cpu")


def say(message):
    """Tell the user what is happening."""
    print(message, file=sys.stderr, flush=True)


def call(*command):
    """Run a step, leaving standard input and output to `cre`."""
    subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, check=True)


def succeeds(*command):
    """Whether a command exists and succeeds within ten seconds."""
    try:
        subprocess.run(command, input=b"", capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return False
    return True


def check_python():
    """Exit unless this Python is new enough."""
    parser = ConfigParser(delimiters=["="])
    parser.read(ROOT / "settings.ini", encoding="utf-8")
    wanted = parser["DEFAULT"]["min_python"]
    if sys.version_info < tuple(map(int, wanted.split("."))):
        sys.exit(
            f"cre_nb needs Python {wanted} or newer, and this is {sys.version.split()[0]}. "
            f"Name another, as in: PYTHON=python{wanted} ./run"
        )


def torch_options():
    """Options that keep pip from CUDA's gigabytes, if there is no GPU and the CPU index answers."""
    if sys.platform != "linux" or succeeds("nvidia-smi", "-L"):
        return []
    fetch = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1], timeout=5)"
    if succeeds(sys.executable, "-c", fetch, f"{CPU_INDEX}/torch/"):
        return ["--no-deps", "--index-url", CPU_INDEX]  # the next step adds its dependencies
    say("PyTorch's CPU index does not answer, so pip will choose the build, which may hold CUDA.")
    return []


def install(extra):
    """Bring the environment up to date with settings.ini."""
    if not succeeds(PYTHON, "-c", "import pip"):
        call(sys.executable, "-m", "venv", "--clear", VENV)
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if not any(VENV.glob("lib/*/site-packages/torch-*.dist-info")):
        say("Installing PyTorch into .venv ...")
        call(*pip, TORCH, *torch_options())
    say("Installing cre_nb and what it needs into .venv; the first time takes a few minutes ...")
    call(*pip, "--editable", f"{ROOT}{extra}")


def main(dev):
    """Install if the stamp that a finished install leaves is missing or out of date."""
    # The path is part of the stamp, because an environment does not survive being moved.
    wanted = hashlib.sha256(bytes(ROOT) + (ROOT / "settings.ini").read_bytes()).hexdigest()
    stamp, lock = VENV / "installed", ROOT / ".venv.lock"

    def current():
        found = stamp.read_text() if stamp.exists() and PYTHON.exists() else ""
        return found.startswith(wanted + " dev" * dev)

    if current():
        return
    check_python()
    with lock.open("a") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        if current():  # another process installed while this one waited
            return
        if lock.stat().st_size:  # a package may be half written, and pip would take it as whole
            say("The last install was interrupted; starting it again.")
            shutil.rmtree(VENV, ignore_errors=True)
        lock.write_text("installing")
        if stamp.exists():
            stamp.unlink()
        try:
            install("[dev]" * dev)
        except subprocess.CalledProcessError as error:
            if error.returncode > 0:  # it gave up by itself, so what is installed is whole
                lock.write_text("")
            sys.exit("The install failed; see above. Run this again to go on from there.")
        lock.write_text("")
        stamp.write_text(wanted + " dev" * dev)


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--dev", action="store_true", help="add the test and notebook tools")
    try:
        main(arguments.parse_args().dev)
    except KeyboardInterrupt:
        sys.exit(130)
