"""The other simulators: an environment for each, and a way to run one that reaches no network."""

import pathlib
import subprocess
import sys

REQUIREMENTS = {
    "fedjax": """fedjax==0.0.17 jax==0.4.30 jaxlib==0.4.30 dm-haiku==0.0.13 optax==0.2.3 numpy<2
        tensorflow-cpu==2.17.1""",
    "pfl": "pfl==0.6.0 torch==2.13.0",
    "flwr": "flwr[simulation]==1.42.0 torch==2.13.0",
    "tff": "tensorflow-federated==0.87.0 setuptools",
}
# TFF pins a jaxlib that is no longer published, and only uv can override a pin.
OVERRIDES = {"tff": "jax==0.4.18\njaxlib==0.4.18\n"}
# With a thread for each core, TFF deadlocks on a small machine.
VARIABLES = {"tff": ["TF_NUM_INTEROP_THREADS=32"]}
# Ray probes cloud addresses, Flower sends telemetry and TFF listens on every interface. So a peer
# gets namespaces of its own, with loopback alone, and its processes end when it does.
ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && "$@"', "isolated"),
]


def _install(peer: str, folder: pathlib.Path) -> None:
    """Make the peer's environment, unless it is there."""
    home = folder / peer
    if (home / "ready").exists():
        return
    print(f"Installing {peer} in {home}", file=sys.stderr)
    python, requirements = home / "bin" / "python", REQUIREMENTS[peer].split()
    subprocess.run(["python3.11", "-m", "venv", home], check=True)
    installer = [python, "-m", "pip", "install", "--quiet"]
    if peer in OVERRIDES:
        subprocess.run([*installer, "uv"], check=True)
        (overrides := home / "overrides.txt").write_text(OVERRIDES[peer])
        installer = [python, "-m", "uv", "pip", "install", "--quiet", "--override", overrides]
    subprocess.run([*installer, *requirements], check=True)
    (home / "ready").touch()


def interpreter(peer: str, folder: pathlib.Path) -> list[str]:
    """The command that runs a script with the peer, which is installed first if need be."""
    _install(peer, folder := folder.resolve())
    return [*ISOLATED, "env", *VARIABLES.get(peer, ()), str(folder / peer / "bin" / "python")]
