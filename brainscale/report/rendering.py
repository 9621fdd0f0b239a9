"""From a template to an HTML file that holds its own pictures."""

import base64
import logging
from typing import Any

import jinja2

from brainscale.report import text
from brainscale.runtime import storage
from brainscale.runtime.storage import outputs

log = logging.getLogger(__name__)


def inline(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def write_page(template: str, values: dict[str, Any], out: str, claim: bool) -> None:
    """A page that is claimed may be replaced by a later `report --out`."""
    loader = jinja2.PackageLoader("brainscale.report", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = environment.get_template(template).render(text=text, **values)
    storage.write(out, storage.redact(page).encode())
    if claim:
        outputs.claim(out, "report")
    log.info(f"The report is {out}")
