"""Training an evidential classifier."""

from functools import partial

from uqcli.analysis.scores import plan_evidence
from uqcli.config.training import TrainingConfig
from uqcli.errors import InputError
from uqcli.io.atomic import validate_output_path
from uqcli.models.checkpoint import create_network
from uqcli.report.data import ReportSpec
from uqcli.runtime.torch_state import seed_generators
from uqcli.training import session
from uqcli.training.evidential_recipes import build_recipe
from uqcli.training.objectives import build_objective
from uqcli.training.snapshots import Snapshots
from uqcli.training.trainer import Trainer

EVIDENTIAL_SPEC = ReportSpec(
    "edl-train", "Evidential classifier, on its test rows", "Most uncertain test rows", ["vacuity"]
)


def train_evidential(config: TrainingConfig) -> session.TrainingResult:
    """Train, save the checkpoint, and report on the test rows."""
    recipe = build_recipe(config.recipe_name, **config.recipe_changes)
    device = config.execution.device
    path = config.output_path if isinstance(config.output_path, str) else None
    if path is not None and not path.lower().endswith(".safetensors"):
        raise InputError(f"-o {path} is not the name of a checkpoint.", "End it in .safetensors.")
    train, test = data = session.open_data(config)
    if path is not None:
        input_paths = [*train.files, *test.files, *config.input_paths]
        validate_output_path(path, input_paths, overwrite=config.overwrite)

    seed_generators(config.seed, device)
    encoder = session.select_encoder(config, recipe.encoder, train)
    recipe = recipe._replace(schedule=recipe.schedule.resolve_epoch_count(train.row_count))
    head = {"bias": recipe.bias, "evidence": recipe.evidence, "prior": recipe.prior}
    network, spec = create_network(encoder, head, train, standardize=recipe.standardize)
    spec.preprocessing.validate_dataset(test, f"A model of {train.name}")
    trainer = Trainer(
        network,
        build_objective(recipe),
        recipe.schedule,
        train,
        device,
        is_built_in=encoder.is_built_in,
    )
    record, snapshots = session.build_record(config, recipe.to_dict(), encoder, train), None
    if config.output_path:
        stem = f"{session.get_file_stem(train)}-edl"
        snapshots = Snapshots(record["recipe"], path, stem, config.resume)
    model = session.run_trainer(trainer, spec, record, snapshots, "Training")
    paths = [snapshots.output_path] if snapshots else []
    plan_analysis = partial(plan_evidence, spec=EVIDENTIAL_SPEC)
    return session.report_training(plan_analysis, [model], paths, data, record, config)
