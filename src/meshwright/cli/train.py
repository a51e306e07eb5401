from meshwright import api
from meshwright.cli.arguments import Nproc, Settings, load_settings
from meshwright.launch.seat import seat_from_environment


def train(settings: Settings = None, nproc: Nproc = None) -> None:
    """Train a model. Run again on the same run.dir, it resumes."""
    result = api.train(load_settings(settings), nproc=nproc)
    seat = seat_from_environment()
    if seat is None or seat.rank == 0:
        outcome = f"The model is in {result.model_dir}" if result.model_dir else "Run the same command to go on."
        print(f"Trained to step {result.step}, loss {result.loss:.4f}. {outcome}")
