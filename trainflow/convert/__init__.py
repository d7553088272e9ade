"""Turn a checkpoint into a Hugging Face model folder, in constant memory and without importing torch."""

from trainflow.convert.errors import ExportRejected, Unconvertible
from trainflow.convert.export import Export, existing_export, export_checkpoint, write_export

__all__ = ["Export", "ExportRejected", "Unconvertible", "existing_export", "export_checkpoint", "write_export"]
