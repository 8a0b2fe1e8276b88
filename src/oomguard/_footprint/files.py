"""Rebuilding a saved model from its configuration, leaving its weights on the disk."""

import io
import json
import os
import re
import zipfile
from pathlib import Path

import h5py

from oomguard._compat.keras import sizing
from oomguard._sizes import MIB, format_size
from oomguard._types import Model

_LARGEST_CONFIGURATION = 256 * MIB
_ZIP, _HDF5 = b"PK\x03\x04", b"\x89HDF"


def load_without_weights(path: str | os.PathLike[str]) -> Model:
    """Returns the model in a `.keras` or `.h5` file, in Keras' safe mode. Call it in a dry run."""
    file = Path(path).expanduser()
    expected = "Expected a .keras or .h5 file written by `model.save`, or a SavedModel"
    if file.is_dir():
        raise ValueError(f"{expected}. Received a folder with no saved_model.pb: {str(file)!r}")
    # The content decides, since Keras before 2.13 wrote HDF5 under either extension.
    with file.open("rb") as stream:
        read = {_ZIP: _read_archive, _HDF5: _read_hdf5}.get(stream.read(4))
    if read is None:
        raise ValueError(f"{expected}. Received {str(file)!r}, which is neither.")
    try:
        model = read(file)
    except (OSError, zipfile.BadZipFile, json.JSONDecodeError) as error:
        raise ValueError(f"{str(file)!r} is cut short or damaged: {error}") from error
    except Exception as error:  # Keras raises all kinds for a configuration that it cannot use.
        raise ValueError(f"Cannot rebuild the model in {str(file)!r}: {_why(error)}") from error
    if not sizing.is_model(model):
        raise ValueError(f"{expected}. Received {str(file)!r}, which holds no model.")
    return model


def _read_archive(file: Path) -> Model | None:
    with zipfile.ZipFile(file) as archive:
        if "config.json" not in archive.namelist():
            return None
        if archive.getinfo("config.json").file_size > _LARGEST_CONFIGURATION:
            raise ValueError(f"its configuration is over {format_size(_LARGEST_CONFIGURATION)}")
        return sizing.model_from_archive(json.loads(archive.read("config.json")))


def _read_hdf5(file: Path) -> Model | None:
    with h5py.File(file, "r") as saved, h5py.File(io.BytesIO(), "w") as weightless:
        if "model_config" not in saved.attrs:
            return None
        weightless.attrs.update(saved.attrs)
        weightless.create_group("model_weights")
        return sizing.model_from_hdf5(weightless)


def _why(error: BaseException) -> str:
    """Keras wraps the reason in the whole configuration, once for each level of nesting."""
    while error.__context__ is not None and "could not be deserialized" in str(error):
        error = error.__context__
    reason = str(error).partition("Full object config")[0].strip()[:400]
    if "safe_mode" in str(error):
        reason = "it has a `Lambda` layer, and loading one runs code from the file."
    elif re.search(r"Could not locate|Cannot deserialize object|Unknown \w+", reason):
        reason += " On the command line, name the module that defines it with `--import`."
    return f"{reason} Load the model yourself and pass it to `oomguard.estimate`."
