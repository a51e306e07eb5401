from meshwright import api
from meshwright.cli.arguments import Nproc, Settings, load_settings
from meshwright.launch.seat import seat_from_environment


def train(settings: Settings = None, nproc: Nproc = None) -> None:
    """Train a model."""
    result = api.train(load_settings(settings), nproc=nproc)
    seat = seat_from_environment()
    if seat is None or seat.rank == 0:
        print(f"Trained to step {result.step}, loss {result.loss:.4f}. The model is in {result.model_dir}")
