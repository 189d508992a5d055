"""Peers from other packages, which take part only where they are installed."""

from importlib.metadata import distributions

PACKAGES = {"fa3": "fa3-fwd", "liger": "liger-kernel"}


def installed_versions() -> dict[str, str]:
    """Return the version of each such package that is here."""
    return {name: found.version for name in PACKAGES.values() for found in distributions(name=name)}


def absent_peers() -> dict[str, str]:
    """Return why each such peer that is not here cannot run."""
    versions = installed_versions()
    return {peer: f"{name} is not installed" for peer, name in PACKAGES.items() if name not in versions}
