"""Build a problem or an update rule from its section of the settings."""

import dataclasses
import inspect
import pkgutil
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from distsgda.config.isolation import import_from_current_folder
from distsgda.config.values import escaped
from distsgda.errors import InputError

_CHECKED_TYPES = (int, float, bool, str, int | None, float | None, str | None)


@dataclasses.dataclass(frozen=True)
class Builder:
    """A function or class that builds a problem or rule, with the options to call it with."""

    function: Callable[..., Any]
    options: dict[str, Any] = dataclasses.field(default_factory=dict)

    def wants(self, name: str) -> bool:
        """Whether the function has this parameter, and no option has set it."""
        return name in inspect.signature(self.function).parameters and name not in self.options

    def __call__(self, **offered: Any) -> Any:
        """Build, passing on those of the offered facts that the function names."""
        arguments = self.options | {k: v for k, v in offered.items() if self.wants(k)}
        try:
            inspect.signature(self.function).bind(**arguments)
        except TypeError as error:
            name = getattr(self.function, "__name__", "The builder")
            raise InputError(
                f"{name} is {error}: give it a default, or a value in the settings."
            ) from error
        return self.function(**arguments)


def builder_for(
    group: str, section: Mapping[str, Any], built_in: Mapping[str, Callable[..., Any]]
) -> Builder:
    """The builder that a section names, with its options checked against its signature."""
    options = {key: value for key, value in section.items() if key not in ("name", "_target_")}
    if section.get("_target_", "") is None:
        raise InputError(f"This run's {group} came from Python: pass it to distsgda.train again.")
    if "_target_" in section:
        function = imported(f"{group}._target_", section["_target_"])
    elif section.get("name") in built_in:
        function = built_in[section["name"]]
    else:
        raise InputError(f"{group}={section.get('name')} is not built in, and has no _target_.")
    signature = inspect.signature(function)
    try:
        signature.bind_partial(**options)
    except TypeError as error:
        raise InputError(f"{group}={section.get('name')} {error}: remove it.") from error
    for key, value in options.items():
        annotation = getattr(signature.parameters.get(key), "annotation", None)
        if annotation in _CHECKED_TYPES:
            options[key] = _converted(f"{group}.{key}", value, annotation)
        elif isinstance(value, dict) and "_target_" in value:
            imported(f"{group}.{key}._target_", value["_target_"])
            options[key] = _instantiated(value)
    return Builder(function, options)


def _instantiated(section: dict[str, Any]) -> Any:
    try:
        return instantiate(escaped(section), _convert_="all")
    except InstantiationException as error:
        # The user's own exception, which would otherwise be reported as a faulty setting.
        raise error.__cause__ or error from None


def imported(key: str, target: str) -> Callable[..., Any]:
    """The function or class that the setting `key` names as `module.function`."""
    # `python -m distsgda` sees the modules in the current folder, and so should `distsgda`.
    import_from_current_folder()
    try:
        function = pkgutil.resolve_name(":".join(str(target).rsplit(".", 1)))
    except (ImportError, AttributeError, ValueError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        if any(frame.name == "<module>" for frame in frames):
            raise  # The module was found, and the fault lies in it.
        raise InputError(
            f"{key}={target} cannot be imported ({error}): "
            "name it as module.function, with the module installed or in the current folder."
        ) from error
    if not callable(function):
        raise InputError(f"{key}={target} must name a function or a class.")
    return function


def _converted(key: str, value: Any, annotation: Any) -> Any:
    schema = dataclasses.make_dataclass("Option", [("value", annotation)])
    try:
        return OmegaConf.structured(schema(escaped(value))).value
    except OmegaConfBaseException as error:
        wanted = getattr(annotation, "__name__", str(annotation).replace("| None", "or null"))
        raise InputError(f"{key}={value} is not allowed: its type is {wanted}.") from error
