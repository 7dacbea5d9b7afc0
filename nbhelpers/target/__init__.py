"""Where things run: this computer, or a phone over adb."""

from nbhelpers.target.base import HOST, Conditions, Host, Target, Upload

__all__ = ["HOST", "Conditions", "Host", "Target", "Upload", "connect"]


def connect(name: str) -> Target:
    """`host`, a phone's serial, its `ADDRESS:PORT`, or `phone` for the only one connected."""
    if name == HOST:
        return Host()
    from nbhelpers.target.phone import Phone

    return Phone(name)
