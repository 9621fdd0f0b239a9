"""The commands that apply a trained model."""

import re
from typing import Annotated, Any, Literal

import typer

from brainscale.cli.clusters import split_overrides
from brainscale.errors import UserError

app = typer.Typer()

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model folder.")]
Data = Annotated[
    list[str],
    typer.Argument(
        metavar="DATA... [KEY=VALUE]...",
        help="A store, a spec, or recordings or their folders. Then overrides, such as clean.resample=250.",
    ),
]
Device = Annotated[
    Literal["cpu", "cuda"] | None,
    typer.Option(help="Where the model runs. Unset, on the CPU, or as a cluster's profile says."),
]
Workers = Annotated[
    int | None,
    typer.Option(min=1, help="How many share the samples. Unset, one, or as a cluster's profile says."),
]
Cluster = Annotated[str | None, typer.Option(metavar="PROFILE", help="Submit it as a job.")]
Member = Annotated[
    Literal["network", "probe", "linear"] | None,
    typer.Option(help="The one member that answers. Unset, the ensemble does."),
]
AllowCode = Annotated[
    bool, typer.Option("--allow-code", help="Import the classes of someone's own that the model names.")
]


def _writable(out: str) -> str:
    from brainscale.runtime import storage

    out = storage.absolute(out)
    storage.check_writable(out.rpartition("/")[0] or "/")
    return out


def _split(data: list[str]) -> tuple[list[str], list[str]]:
    """The locations, and the overrides of their spec."""
    overrides = [each for each in data if re.match(r"(source|clean|windows|graph|units)\.[\w.]+=", each)]
    return [each for each in data if each not in overrides], overrides


def _apply(
    data: list[str],
    out: str | None,
    device: str | None,
    workers: int | None,
    cluster: str | None,
    **rest: Any,
) -> None:
    """`rest` has the other fields of an `Order`."""
    from brainscale.cli import orders
    from brainscale.commands import place_of

    data, for_profile = split_overrides(data) if cluster else (data, [])
    locations, overrides = _split(data)
    order = orders.Order(data=locations, overrides=overrides, out=out and _writable(out), **rest)
    if cluster:
        sizes = {"device": device, "workers": workers}
        orders.submit(order, cluster, for_profile, {key: value for key, value in sizes.items() if value})
    else:
        orders.carry_out(order, place_of(device or "cpu", workers or 1))


def _pairs(option: str, given: list[str] | None) -> dict[str, list[str]]:
    pairs: dict[str, list[str]] = {}
    for text in given or ():
        name, _, value = text.partition("=")
        if not name or not value:
            raise UserError(f"Cannot read {option} {text}. Write it as NAME=VALUE.")
        pairs.setdefault(name, []).append(value)
    return pairs


@app.command()
def predict(
    model: Model,
    data: Data,
    out: Annotated[str, typer.Option(metavar="FILE", help="The table to write, tab-separated.")],
    per_sample: Annotated[
        bool, typer.Option("--per-sample", help="Do not average a subject's samples.")
    ] = False,
    member: Member = None,
    device: Device = None,
    workers: Workers = None,
    cluster: Cluster = None,
    allow_code: AllowCode = False,
) -> None:
    """Predict with a fine-tuned model."""
    options = {"per_sample": per_sample}
    _apply(
        data,
        out,
        device,
        workers,
        cluster,
        command="predict",
        member=member,
        model=model,
        allow_code=allow_code,
        options=options,
    )


@app.command()
def evaluate(
    model: Model,
    data: Data,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="The scores to write, as JSON.")] = None,
    target: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The labels, if not named as in training.")
    ] = None,
    where: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN=CONDITION", help="Score only these samples.")
    ] = None,
    merge: Annotated[
        list[str] | None, typer.Option(metavar="CLASS=LABEL", help="This cohort's label for a class.")
    ] = None,
    group: Annotated[str, typer.Option(metavar="COLUMN", help="What the intervals resample.")] = "subject",
    disjoint: Annotated[
        bool, typer.Option("--disjoint", help="Declare that the model saw none of these people.")
    ] = False,
    member: Member = None,
    device: Device = None,
    workers: Workers = None,
    cluster: Cluster = None,
    allow_code: AllowCode = False,
) -> None:
    """Score a fine-tuned model on another labelled cohort."""
    conditions, labels = _pairs("--where", where), _pairs("--merge", merge)
    options = {"target": target, "where": conditions, "merge": labels, "group": group, "disjoint": disjoint}
    _apply(
        data,
        out,
        device,
        workers,
        cluster,
        command="evaluate",
        member=member,
        model=model,
        allow_code=allow_code,
        options=options,
    )


@app.command()
def embed(
    model: Model,
    data: Data,
    out: Annotated[str, typer.Option(metavar="FOLDER", help="The Zarr group to write.")],
    units: Annotated[bool, typer.Option(help="Write each unit's encoding too.")] = True,
    device: Device = None,
    workers: Workers = None,
    cluster: Cluster = None,
    allow_code: AllowCode = False,
) -> None:
    """Write each sample's encodings, of the whole brain and of each unit, with its labels."""
    options = {"units": units}
    _apply(
        data,
        out,
        device,
        workers,
        cluster,
        command="embed",
        model=model,
        allow_code=allow_code,
        options=options,
    )


@app.command()
def export(
    model: Model,
    out: Annotated[str, typer.Option(metavar="FOLDER", help="The folder to write the files into.")],
    member: Member = None,
    length: Annotated[
        int | None,
        typer.Option(min=1, help="The time points that samples are padded to. Unset, training's longest."),
    ] = None,
    onnx: Annotated[bool, typer.Option(help="Write model.onnx too.")] = True,
    allow_code: AllowCode = False,
) -> None:
    """Write a head as a torch.export program and an ONNX file, which run without brainscale."""
    from brainscale import commands
    from brainscale.cli.console import print_lines

    print_lines(commands.export(model, out, member=member, length=length, onnx=onnx, allow_code=allow_code))


@app.command()
def explain(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A model folder, or RUN/finetune/NAME for all its folds and seeds."
        ),
    ],
    data: Data,
    out: Annotated[
        str, typer.Option(metavar="NAME", help="The name that the tables, pictures and images start with.")
    ],
    only: Annotated[
        str | None, typer.Option("--class", help="Only the samples predicted as this class.")
    ] = None,
    samples: Annotated[
        int, typer.Option(min=1, help="The most samples to average over, for each model.")
    ] = 100,
    steps: Annotated[int, typer.Option(min=2, help="Points along the path of integration.")] = 32,
    member: Member = None,
    device: Device = None,
    allow_code: AllowCode = False,
) -> None:
    """Map what a model's predictions rest on, by integrated gradients."""
    from brainscale import commands
    from brainscale.cli.console import print_lines

    locations, overrides = _split(data)
    written = commands.explain(
        model,
        locations,
        overrides,
        out=_writable(out),
        only=only,
        samples=samples,
        steps=steps,
        member=member,
        device=device or "cpu",
        allow_code=allow_code,
    )
    print_lines(written)
