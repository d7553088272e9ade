"""Which kind of store a URL names."""

from trainflow.store.backend import Access, Backend


def open_backend(url: str, access: Access | None = None) -> Backend:
    """Each kind is imported when it is met: a local store should not wait for boto3."""
    scheme, found, rest = url.partition("://")
    if not found or scheme in {"file", "local"}:
        from trainflow.store.folder import Folder

        return Folder(rest if found else url, access)
    if scheme.lower() in {"s3", "s3a"}:
        from trainflow.store.s3.bucket import Bucket

        return Bucket(url, access)
    from trainflow.store.filesystem import FileSystem

    return FileSystem(url, access)
