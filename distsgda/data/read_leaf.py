"""Reading the JSON files of the LEAF benchmark, which hold each user's rows."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from distsgda.config.schema import DataConfig
from distsgda.data.checks import open_bytes, quote, require_text_room
from distsgda.data.labels import Categories
from distsgda.data.source import FileContents
from distsgda.errors import InputError


def read_leaf(path: Path, data: DataConfig) -> FileContents:
    """The rows of all users, with each user as a site, in the file's order."""
    require_text_room(path, data, weight=2)
    with open_bytes(path) as file:
        content = json.load(file)
    try:
        users = [str(user) for user in content["users"]]
        parts = [(content["user_data"][u]["x"], content["user_data"][u]["y"]) for u in users]
        sizes = [len(x) if len(x) == len(y) else -1 for x, y in parts]
    except (KeyError, TypeError):
        raise InputError(
            f"{path} is not in LEAF's layout, with `users`, and `user_data` that holds each one's "
            "`x` and `y`. Save other JSON as CSV, or pass a DataFrame from Python."
        ) from None
    if -1 in sizes:
        user = quote(users[sizes.index(-1)])
        raise InputError(f"{path}: the user {user} has not as many `y` as `x`. Mend the file.")
    try:
        features = np.array([row for x, _ in parts for row in x], np.float64)
    except (TypeError, ValueError):
        raise InputError(
            f"{path}: each `x` must be a list of numbers, all of one length. Turn text or the "
            "names of images into tensors yourself, and pass them as shards."
        ) from None
    features = features.reshape(len(features), np.prod(features.shape[1:], dtype=int))
    labels = Categories.of(np.array([str(label) for _, y in parts for label in y]))
    sites = Categories([*users], np.repeat(np.arange(len(users)), sizes))
    return FileContents(str(path), features, labels, sites=sites)


def joined(files: Sequence[FileContents]) -> FileContents:
    """One set from the files over which LEAF spreads its users."""
    if len(files) == 1:
        return files[0]
    if len({file.features.shape[1] for file in files}) > 1:
        raise InputError(f"{files[0].name} and the files after it differ in their features.")
    labels = Categories.joined([file.labels for file in files])
    sites = Categories.joined([file.sites for file in files if file.sites])
    features = np.concatenate([file.features for file in files])
    return FileContents(f"{len(files)} files", features, labels, sites=sites)
