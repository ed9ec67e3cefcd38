"""`dalidet rollout`."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dalidet.builds.inventory import cards_in
from dalidet.cli import options
from dalidet.cli.console import out, print_table
from dalidet.client.rpc.fleet import check_reachable, wait_for_version
from dalidet.errors import InputError
from dalidet.pipelines.ensembles import rollout as versions
from dalidet.thresholds import CONFIDENT, ThresholdsFile

log = logging.getLogger(__name__)


@options.with_access
def rollout(
    version: Annotated[
        int | None,
        Argument(metavar="[VERSION]", help="The number of the version to serve. Without it, the versions are listed."),
    ] = None,
    model_repository: options.ModelRepository = Path("model_repository"),
    name: options.Name = "",
    url: Annotated[
        list[str] | None, Option(metavar="HOST:PORT", help="Switch only once this server has loaded the version.")
    ] = None,
    thresholds: options.ThresholdsToStore = None,
    remove: Annotated[bool, Option("--remove", help="Delete VERSION, which frees its memory on the server.")] = False,
    force: Annotated[
        bool, Option("--force", help="Switch even if callers would have to change what they send.")
    ] = False,
    timeout: Annotated[float, Option(min=0, metavar="SECONDS", help="How long to wait for the servers.")] = 300.0,
    access: options.Access | None = None,
) -> None:
    """Switch the server to a newer or older version of a model."""
    repository = model_repository.resolve()
    if thresholds and (remove or version is None):
        raise InputError("--thresholds needs the number of a version, and does not go with --remove")
    if version is None:
        if remove:
            raise InputError("--remove needs the number of a version")
    elif remove:
        versions.remove_version(repository, name, version)
    else:
        card = versions.find_version(repository, name, version)
        file = ThresholdsFile.read(thresholds) if thresholds else None
        stored = file.stored_in(card) if file else card
        if cards_in(repository)[name].thresholds and not stored.thresholds:
            log.warning("version %d has no thresholds, so clients go back to %g; see --thresholds", version, CONFIDENT)
        if not force:
            versions.check_same_interface(repository, name, card)
        if url:
            check_reachable(url, name, access)
            wait_for_version(url, card.name, card, access, timeout)
        versions.roll_out(repository, name, version, card, file)
        if url:
            wait_for_version(url, name, stored, access, timeout)
        else:
            out.print(
                "The repository was switched without asking a server. Give --url to wait until one has loaded the"
                " version."
            )
    known, live = versions.versions_of(repository, name), cards_in(repository)[name].model_version
    rows = [
        (
            f"{number} live" if number == live else str(number),
            card.name or "-",
            card.model,
            card.weights_sha256[:12],
            "stored" if card.thresholds else "-",
        )
        for number, card in known.items()
    ]
    print_table(("version", "--name", "model", "weights", "thresholds"), rows, text_columns=5)
