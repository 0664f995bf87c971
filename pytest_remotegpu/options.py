"""The table of settings. Every pytest run imports this, so it imports nothing itself."""

DEFAULT_VRAM_GB = 8
# NAME: (default, help). The parser for each is in `settings.py`.
SETTINGS = {
    "config": (
        None,
        "the file whose [tool.remotegpu] is used; by default the nearest pyproject.toml",
    ),
    "profile": (None, "lay [tool.remotegpu.profiles.PROFILE] over the other settings"),
    "provider": ("vast", "where the machines come from: vast, runpod, hf, slurm, ssh, local, ..."),
    "shards": ("auto", "number of machines"),
    "workers": ("1", "test processes at once per GPU, or auto; -n means this too"),
    "link": ("auto", "ssh or http (live, test the working tree), or logs (tests a pushed commit)"),
    "type": ("", "acceptable GPU models, comma-separated"),
    "matrix": ("", "GPU models, comma-separated; the suite runs once on each"),
    "vram": (f"{DEFAULT_VRAM_GB}GB", "least memory per GPU"),
    "count": ("1", "GPUs per machine"),
    "cuda": (None, "least CUDA version of the driver; by default the image's"),
    "capability": (None, "least compute capability; by default 7.5"),
    "disk": ("32GB", "disk per machine"),
    "ram": (None, "least host memory"),
    "cores": (None, "least CPU cores"),
    "filter": ("", "the provider's own condition on offers, such as 'inet_down>=500'"),
    "max-price": (None, "dollars per machine-hour; on vast 0.20, unless a bigger GPU is asked for"),
    "budget": ("2.00", "dollars for the whole run, worst case"),
    "timeout": ("1h", "limit of the whole run; no machine outlives it"),
    "boot-timeout": ("10m", "how long a machine may take to give its first sign of life"),
    "lease": ("3m", "how long a machine outlives this process, or waits after its last result"),
    "poll": ("5s", "interval between polls of the provider"),
    "retries": ("3", "replacement machines per shard"),
    "image": (None, "container image; by default a pinned one that suits the project"),
    "image-login": (None, "login for a private image's registry; the host can read it"),
    "python": (None, "version or path of the interpreter on the machine"),
    "install": (None, "shell command that installs the project; detected by default"),
    "extras": ("", "extras or dependency groups to add to the detected install, comma-separated"),
    "with": ("", "a package to add to the install"),
    "build": (None, "shell command run once per machine after the install"),
    "check": (None, "shell command that must succeed before tests run; a GPU probe by default"),
    "env": ("", "NAME or NAME=VALUE to set on the machines"),
    "secret": ("", "like env, but sent only over a private link and masked in all output"),
    "repo": (None, "git URL that the logs link clones"),
    "ref": (None, "branch, tag or commit that the logs link tests"),
    "root": (None, "folder to upload; git's top level by default"),
    "include": ("", "glob of files to upload although they are ignored or hold credentials"),
    "exclude": ("", "glob of files not to upload"),
    "max-upload": ("1GB", "refuse a larger upload"),
    "isolate": ("none", "none: each worker collects the whole suite; file: a process per file"),
    "preload": ("auto", "with isolate=file: modules to import once for all files; auto or off"),
    "test-timeout": (None, "limit for each test, enforced from outside its process"),
    "reruns": ("0", "reruns of a failed test, each in a fresh process"),
    "keep": (None, "keep the machines up this long, for the next run"),
    "baseline": (None, "an earlier run report or JUnit file to compare with"),
    "artifacts": ("", "glob of files to bring back into remote-gpu-artifacts/<machine>/"),
    "report": (None, "path of the JSON run report"),
    "label": ("", "free text on the machines, for 'remotegpu reap --label'"),
    "hosts": ("", "SSH destinations for provider ssh, comma-separated; or Slurm's login node"),
    "account": (None, "who pays: a Slurm account, Hugging Face namespace or NGC organisation"),
    "partition": (None, "the Slurm partition"),
    "slurm-args": (None, "further arguments for Slurm's allocation, such as '--qos=short'"),
    "endpoint": (None, "name of the Vast serverless endpoint"),
    "session-cost": ("100", "the load that a session declares to the Vast serverless endpoint"),
    "instance-type": (None, "NVIDIA's name for the kind of machine, such as GPU.H100_1x"),
    "rate": (None, "dollars per machine-hour, for a provider that publishes no prices"),
    "debug": ("off", "log provider requests and replies, redacted"),
    "dry-run": ("off", "show files, shards, offers and the worst-case cost; rent nothing"),
}
FLAGS = ("debug", "dry-run")
REPEATABLE = ("extras", "with", "filter", "env", "secret", "include", "exclude", "artifacts")


def destination(name: str) -> str:
    """The attribute of pytest's options; in capitals, the variable."""
    return "remote_gpu_" + name.replace("-", "_")


def argument_spec(name: str) -> dict[str, object]:
    """Keyword arguments for argparse's `add_argument`."""
    default, text = SETTINGS[name]
    spec: dict[str, object] = {"dest": destination(name), "default": None, "help": text}
    if name in FLAGS:
        return {**spec, "action": "store_true"}
    if name in REPEATABLE:
        spec.update(action="append", help=f"{text} (repeatable)")
    elif default:
        spec["help"] = f"{text} (default: {default})"
    return {**spec, "metavar": name.upper().replace("-", "_")}
