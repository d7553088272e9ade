"""Turn a checkpoint into a Hugging Face model folder, in constant memory and without importing torch."""

from trainflow.convert.errors import ExportRejected, Unconvertible
from trainflow.convert.export import Export, existing_export, export_checkpoint, make_export, write_export
from trainflow.convert.model_check import Checker

__all__ = [
    "Checker",
    "Export",
    "ExportRejected",
    "Unconvertible",
    "existing_export",
    "export_checkpoint",
    "make_export",
    "write_export",
]
