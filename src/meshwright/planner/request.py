"""The question that the planner answers, from a run's settings."""

from dataclasses import dataclass

from meshwright.errors import InputError
from meshwright.planner.workload import Workload
from meshwright.spec.cluster import Cluster
from meshwright.spec.layout import check_device_count
from meshwright.spec.model import ModelSpec
from meshwright.spec.settings import LayoutSettings, Precision, RunConfig

MOST_DEVICES = 2**20
_MOST_SEQUENCES_A_DEVICE = 2**14
_DEFAULT_SEQ_LEN = 2048


@dataclass(frozen=True)
class Request:
    workload: Workload
    fixed: LayoutSettings
    cluster: Cluster
    devices: int


def make_request(config: RunConfig, model: ModelSpec, precision: Precision, cluster: Cluster, devices: int) -> Request:
    """Whatever this accepts, `plan` and `train` both accept."""
    if not 1 <= devices <= MOST_DEVICES:
        raise InputError(f"A job has 1 to {MOST_DEVICES:,} devices, not {devices:,}.")
    if cluster.devices is not None and devices > cluster.devices:
        raise InputError(
            f"The cluster {cluster.name} describes {cluster.devices} devices, and the job has {devices}. "
            "Add a tier for the links beyond them, or use fewer."
        )
    seq_len = config.data.seq_len or min(_DEFAULT_SEQ_LEN, model.max_positions)
    if model.sliding_window is not None and seq_len > model.sliding_window:
        raise InputError(
            f"{config.model.source} has sliding_window={model.sliding_window}, which is not implemented and would "
            f"take effect at data.seq_len={seq_len}. Use data.seq_len={model.sliding_window} or less."
        )
    if config.train.global_batch > _MOST_SEQUENCES_A_DEVICE * devices:
        raise InputError(
            f"train.global_batch={config.train.global_batch} is over {_MOST_SEQUENCES_A_DEVICE:,} sequences for each "
            "device. It counts sequences, not tokens: divide it by data.seq_len."
        )
    check_device_count(config.layout, devices)
    workload = Workload(model, seq_len, config.train.global_batch, precision, dropout=config.model.dropout > 0)
    return Request(workload, config.layout, cluster, devices)
