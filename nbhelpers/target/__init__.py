"""Where things run: this computer, or a phone over adb."""

from nbhelpers.target.base import HOST, Conditions, Host, Target, Upload, Watch
from nbhelpers.target.connection import connect

__all__ = ["HOST", "Conditions", "Host", "Target", "Upload", "Watch", "connect"]
