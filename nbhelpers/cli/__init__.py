"""The commands: the headless pipeline, sweeps, packs and the report."""

from nbhelpers.cli.commands import main
