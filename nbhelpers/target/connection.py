"""From a target's name to the target."""

from nbhelpers.target.base import HOST, Host, Target


def connect(name: str) -> Target:
    """`host`, a phone's serial, its `ADDRESS:PORT`, or `phone` for the only one connected."""
    if name == HOST:
        return Host()
    from nbhelpers.target.phone import Phone

    return Phone(name)
