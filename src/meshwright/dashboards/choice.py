"""Which sinks the settings ask for. A sink has the name of its setting, its library, its extra and its folder."""

import re
from importlib.util import find_spec

from meshwright.errors import InputError
from meshwright.spec.settings import RunSettings

_SWITCH_WORDS = ("true", "false", "yes", "no", "on", "off", "none", "null", "0", "1")
_WANDB_PROJECT = re.compile(r"([^/\\#?%:]+/)?[^/\\#?%:]{1,128}")


def sinks_asked_for(settings: RunSettings) -> list[str]:
    return [name for name in ("tensorboard", "wandb") if getattr(settings, name)]


def check_sinks(settings: RunSettings) -> None:
    project = settings.wandb
    if project and (project.lower() in _SWITCH_WORDS or not _WANDB_PROJECT.fullmatch(project)):
        raise InputError(
            f"run.wandb={project} does not name a project. Give PROJECT or ENTITY/PROJECT, of at most 128 characters "
            "and without \\ # ? % or :. To log nothing, leave it out."
        )
    for name in sinks_asked_for(settings):
        # Without an origin it is a mere folder of that name, such as a run's own.
        if (found := find_spec(name)) is None or found.origin is None:
            raise InputError(
                f"run.{name} needs the {name} package. Install it with `pip install {name}`, or leave the setting out."
            )
