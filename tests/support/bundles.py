"""Bundles, changed as another release might have written them."""

import io
import tarfile

from tests.support.programs import bundle_files


def packed(files):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return archive.getvalue()


def edited(bundle, name, old, new):
    files = bundle_files(bundle)
    assert old in files[name]
    return packed({**files, name: files[name].replace(old, new)})
