"""The user's own `ultralytics`. It is under the AGPL, so dalidet never installs it."""

import importlib.util
from importlib.metadata import packages_distributions, version

# Otherwise it installs packages, downloads files and reports its use.
OFFLINE = {"YOLO_AUTOINSTALL": "false", "YOLO_OFFLINE": "true", "YOLO_VERBOSE": "false"}


def installed_version() -> str | None:
    if importlib.util.find_spec("ultralytics") is None:
        return None
    names = packages_distributions().get("ultralytics")  # it is published under several
    return version(names[0]) if names else "from source"
