"""Where things run: this computer, or a phone over adb."""

from nbhelpers.target.base import DUMP_FILE, HOST, Conditions, Host, Target
from nbhelpers.target.connection import connect
