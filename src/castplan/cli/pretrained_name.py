"""The argument `hf:ID[/SUBFOLDER][@REV][#CLASS]`, in its parts."""

import os
import re
from typing import TYPE_CHECKING, NamedTuple

from castplan.base.errors import CastplanError

if TYPE_CHECKING:
    from castplan.models.checkpoints import Checkpoint


class PretrainedName(NamedTuple):
    location: str  # A name on the hub, or a folder.
    revision: str | None = None
    model_class: str | None = None
    subfolder: str = ""  # Only for a name on the hub.

    def __str__(self) -> str:
        place = "/".join(filter(None, [self.location, self.subfolder]))
        return f"hf:{place}@{self.revision}" if self.revision else f"hf:{place}"

    @property
    def checkpoint(self) -> "Checkpoint":
        from castplan.models.checkpoints import Checkpoint  # Names are checked before torch is imported.

        return Checkpoint(self.location, self.revision, self.subfolder)


def parse_name(argument: str) -> PretrainedName:
    text = os.path.expanduser(argument.removeprefix("hf:"))  # A shell does not expand a ~ after the prefix.
    folder, _, model_class = text.rpartition("#")
    if os.path.isdir(text):  # A folder's own name may hold either mark.
        return PretrainedName(text)
    if os.path.isdir(folder) and model_class.isidentifier():
        return PretrainedName(folder, None, model_class)
    parts = re.fullmatch(r"([^@#]+)(?:@([^@#]+))?(?:#(\w+))?", text)
    if parts is None:
        raise CastplanError(
            f'"{argument}" is not a Hugging Face name or folder. Write hf:ID, hf:ID@REV or hf:ID#CLASS.'
        )
    name = PretrainedName(parts[1], parts[2], parts[3])
    if name.revision and os.path.isdir(name.location):
        raise CastplanError(
            f"{name.location} is a folder, and only a hub name has revisions. Leave out @{name.revision}."
        )
    if os.path.isdir(name.location):
        return name
    if name.location.startswith(("/", "./", "../")):
        raise CastplanError(f"There is no folder {name.location}. Check the path.")
    steps = name.location.strip("/").split("/")  # A name on the hub has two parts at most.
    return name._replace(location="/".join(steps[:2]), subfolder="/".join(steps[2:]))
