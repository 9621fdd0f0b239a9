"""A call of `predict`, `evaluate` or `embed`: carried out here, or sent to a cluster."""

import logging
import posixpath
import shlex
from contextlib import AbstractContextManager
from typing import Any, Literal

from pydantic import BaseModel

from brainscale.cli.console import print_scores
from brainscale.commands import applying, scoring_columns
from brainscale.config.compute import Compute
from brainscale.config.profile import load_profile
from brainscale.config.spec import Spec, load_spec
from brainscale.errors import UserError, errors_in
from brainscale.inference import predict
from brainscale.inference.evaluate import evaluate_model
from brainscale.inference.predict import Inference, prediction_tables, write_predictions
from brainscale.inference.raw import data_set_of
from brainscale.launch import job_request, submission
from brainscale.launch.job_request import Request, prepare_application, refuse_secrets
from brainscale.runtime import storage
from brainscale.runtime.storage import outputs

log = logging.getLogger(__name__)


class Order(BaseModel):
    command: Literal["predict", "evaluate", "embed"]
    model: str
    data: list[str] | Spec
    overrides: list[str]
    out: str | None  # absolute
    allow_code: bool
    member: str | None = None
    options: dict[str, Any]  # the keywords of the command's function

    def check_out(self) -> None:
        if self.out and self.command == "embed":
            predict.check_replaceable(self.out)
        elif self.out:
            outputs.check_replaceable(self.out, self.command)

    def opened(self, place: str | Compute) -> AbstractContextManager[Inference]:
        labels = None
        if self.command == "evaluate":
            labels = scoring_columns(*(self.options[name] for name in ("target", "where", "group")))
        embeds = self.command == "embed"
        return applying(
            self.model, self.data, self.overrides, place, self.allow_code, embeds, labels, self.member
        )


def carry_out(order: Order, place: str | Compute) -> None:
    order.check_out()
    with order.opened(place) as inference:
        if order.command == "evaluate":
            _evaluate(order, inference)
            return
        assert order.out is not None
        if order.command == "predict":
            write_predictions(prediction_tables(inference, **order.options), order.out)
        else:
            predict.write_embeddings(inference, order.out, **order.options)


def _evaluate(order: Order, inference: Inference) -> None:
    scores = evaluate_model(inference, **order.options).scores()
    print_scores({order.options["target"] or inference.model.task().head.target or "model": scores})
    if order.out:
        storage.write_json(order.out, scores)
        outputs.claim(order.out, "evaluate")


def _portable(order: Order, out_folder: str) -> tuple[Order, str | dict[str, Any]]:
    """The order without relative paths, and the spec or the folder that the nodes have to reach."""
    if not isinstance(order.data, list) or len(order.data) != 1:
        raise UserError("--cluster takes one DATA: a store, a spec, a folder, or a pattern in quotes.")
    location = storage.absolute(order.data[0])
    order = order.model_copy(update={"model": storage.absolute(order.model)})
    if not location.lower().endswith((".yaml", ".yml")):
        return order.model_copy(update={"data": [location]}), data_set_of(location)
    spec = load_spec(location, order.overrides)
    source = spec.source.model_copy(update={"root": storage.absolute(spec.source.root)})
    # Nothing is stored, so the nodes need not reach the spec's own store.
    spec = spec.model_copy(update={"source": source, "store": out_folder})
    return order.model_copy(update={"data": spec, "overrides": []}), spec.model_dump(mode="json")


def submit(order: Order, file: str, overrides: list[str], sizes: dict[str, Any]) -> None:
    """`overrides` are the profile's. `sizes` are the keys of `compute` that the user gave."""
    if not order.out:
        raise UserError("--cluster needs --out, since the job's log is kept next to it.")
    output, out_folder = f"{order.out}.job", posixpath.dirname(order.out)
    order, data = _portable(order, out_folder)
    profile = load_profile(file, overrides)
    places = {"MODEL": order.model, "DATA": data, "--out": out_folder}
    with errors_in(file):
        details = order.model_dump(mode="json")
        request, profile = prepare_application(details, places, output, profile, sizes)
        refuse_secrets(submission.SCHEDULERS[profile.scheduler].render(request, profile))
    order.check_out()
    if job_request.unmounted(request.job, profile):
        log.warning(
            "This machine does not mount the model or the data, so the job checks them when it starts"
        )
    else:
        with order.opened("cpu"):
            pass
    with errors_in(file):
        print(f"Submitted {submission.submit(request, profile).title}")
    log.info(f"Follow it with: brainscale logs --follow {shlex.quote(request.output)}")


def carry_out_submitted(request: Request) -> None:
    carry_out(Order.model_validate(request.job["order"]), Compute.model_validate(request.job["compute"]))
