"""Settings that keep a Ray cluster on this machine from contacting any other host."""

from pathlib import Path

# Ray reads these when it is imported. The first puts it on loopback, with no search for its own address.
LOOPBACK_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
# Even with usage statistics off, Ray probes for a cloud's metadata service unless its home has this file.
# It has no public setting for that, so a test checks that it still honours the file.
_MARKER = "ray_bootstrap_config.yaml"


def mark_home(directory: Path) -> None:
    """Write the file that disables Ray's cloud metadata probe into the home `directory`."""
    (directory / _MARKER).write_text("{}")


def mirror_home(directory: Path) -> str:
    """Return `directory`, made a marked home for Ray with links to the user's own files, such as keys."""
    mark_home(directory)
    if (home := Path.home()).is_dir():
        for entry in home.iterdir():
            if entry.name not in (_MARKER, ".ray"):
                (directory / entry.name).symlink_to(entry)
    return str(directory)
