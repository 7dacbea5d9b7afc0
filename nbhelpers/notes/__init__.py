"""The notebooks as steps: their order, files and parameters, and the notes that they leave."""

from nbhelpers.notes.notebook_files import (
    FOUNDATIONS,
    NOTEBOOKS,
    STEPS,
    TITLES,
    declared,
    diagrams_of,
    notebook_path,
)
from nbhelpers.notes.store import Failure, Note, Notes
