"""`distsgda train`: composes the settings as a Hydra application, and trains them."""

import argparse
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import hydra
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf

from distsgda.cli.exiting import exit_with
from distsgda.config.composition import CONFIG_MODULE, checked, explained
from distsgda.config.isolation import own_hydra, restoring_import_path
from distsgda.config.limits import check_multirun, check_yaml
from distsgda.environment import variables
from distsgda.errors import DistsgdaError, DivergedError, InputError


class CheckedFiles(FileConfigSource):
    """Hydra's reader of users' YAML files, with the limits on their size checked first."""

    def load_config(self, config_path: str) -> ConfigResult:
        """The content of one file."""
        check_yaml(Path(self.path, self._normalize_file_name(config_path)))
        loaded = super().load_config(config_path)
        if isinstance(loaded.config, DictConfig):
            sweep = OmegaConf.select(loaded.config, "hydra.sweeper.params") or {}
            check_multirun(f"{key}={values}" for key, values in sweep.items())
        return loaded


def main(arguments: list[str]) -> None:
    """Train the settings that these overrides and flags of Hydra's give."""
    sweeps = bool({"--multirun", "-m"} & set(arguments))
    if sweeps and "RANK" in os.environ:
        raise InputError(
            "--multirun cannot run under torchrun, where each rank would sweep by itself: "
            "use `distsgda study` with the same comma lists."
        )
    if sweeps and any(re.fullmatch(r"out=[^,$]*", argument) for argument in arguments):
        raise InputError("Each run of a sweep needs its own folder: leave out= unset.")
    _refuse_hidden_config(arguments)
    check_multirun(argument for argument in arguments if "," in argument or "(" in argument)
    diverged = []

    def train(settings: DictConfig) -> None:
        try:
            _train(settings)
        except DistsgdaError as error:
            if not (sweeps and isinstance(error, DivergedError)):
                exit_with(error)
            print(f"distsgda: {error}", file=sys.stderr)
            diverged.append(error)

    with _as_hydra_application(arguments), restoring_import_path(), explained():
        hydra.main(f"pkg://{CONFIG_MODULE}", "config", version_base="1.3")(train)()
    if diverged:
        sys.exit(DivergedError.exit_code)


@contextmanager
def _as_hydra_application(arguments: list[str]) -> Iterator[None]:
    """The process-wide state that `hydra.main` reads and sets, given back afterwards."""
    Plugins.instance()  # Its first call registers the readers.
    readers, root = SourcesRegistry.instance().types, logging.getLogger()
    before = readers["file"], sys.argv, root.handlers[:], root.level
    readers["file"], sys.argv = CheckedFiles, ["distsgda train", *arguments]
    try:
        # With this variable Hydra raises errors, and does not print them.
        with own_hydra(), variables({"HYDRA_FULL_ERROR": "1"}, overwrite=True):
            yield
    finally:
        readers["file"], sys.argv, root.handlers[:], level = before
        root.setLevel(level)


def _refuse_hidden_config(arguments: list[str]) -> None:
    """Refuse a user's config.yaml that ours would hide, since Hydra looks in the package first."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", type=Path)
    parser.add_argument("--config-name", "-cn", default="config")
    flags, _ = parser.parse_known_args(arguments)
    hides = flags.config_name.removesuffix(".yaml") == "config"
    if hides and flags.config_dir and (flags.config_dir / "config.yaml").exists():
        raise InputError(
            f"{flags.config_dir}/config.yaml has the name of the built-in one, which would hide "
            f"it: rename it, or use --config-path {flags.config_dir.resolve()} to take it whole."
        )


def _train(settings: DictConfig) -> None:
    with explained():
        config = checked(settings)
    # Imported late, so that --help and a mistyped key do not wait for torch.
    from distsgda.training.api import run_training
    from distsgda.training.setup import TrainingArguments

    run_training(TrainingArguments(config), returns=False)
