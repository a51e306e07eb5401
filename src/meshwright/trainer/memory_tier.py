"""Setting up the tier in host memory: whether a run uses it, which ranks share a node, and whether there is room."""

import json
import secrets
import socket
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from meshwright.checkpoint.memory import slots
from meshwright.checkpoint.memory.keeper import Keeper
from meshwright.checkpoint.memory.peers import SECRET_BYTES, Address, Peer, PeerServer, choose_peers
from meshwright.checkpoint.memory.slots import Slots
from meshwright.comm.mesh import Mesh
from meshwright.config.settings import RunConfig
from meshwright.config.units import format_bytes
from meshwright.errors import InputError
from meshwright.planner.checkpoints import job_mtbf_s, plan_saving
from meshwright.planner.search import Priced
from meshwright.runlog.events import is_a_restart, latest
from meshwright.runlog.folder import RunFolder
from meshwright.spec.model import ModelSpec
from meshwright.trainer.cadence import History
from meshwright.trainer.callback import RankContext
from meshwright.trainer.job import Job
from meshwright.trainer.snapshot import saved_parts
from meshwright.trainer.step import Trainer
from meshwright.watch.finding import Finding

_USABLE_SHARE = 0.9
_NEW_RUN = History()
_NO_KEEPER = (
    "this launcher ends all of a job's processes with the first that fails, and their memory with them. "
    "Use torchrun with --max-restarts, or have `meshwright slurm` write a script for checkpoint.memory=true"
)


def gather_json(mesh: Mesh, own: object) -> list[Any]:
    """Every rank's, on every rank. Through the store, a large job's would take minutes."""
    text = torch.frombuffer(bytearray(json.dumps(own).encode()), dtype=torch.uint8)
    longest = int(mesh.world.all_gather(torch.tensor([len(text)], device=mesh.device), "memory tier").wait().max())
    row = torch.nn.functional.pad(text, (0, longest - len(text)), value=ord(" ")).to(mesh.device)
    return [json.loads(each.tobytes()) for each in mesh.world.all_gather(row[None], "memory tier").wait().cpu().numpy()]


class _Seat(NamedTuple):
    host: str
    node: str
    """Its keeper's identity."""
    shard_bytes: int
    room_bytes: int
    problem: str | None


class MemoryTier:
    """One rank's way to its node's slots, and to the other nodes'. All ranks make it together."""

    def __init__(self, mesh: Mesh, own: Slots, seats: Sequence[_Seat], secret: bytes) -> None:
        self.slots, self.hosts, self.nodes = own, [seat.host for seat in seats], [seat.node for seat in seats]
        self.peers = choose_peers(self.nodes)
        self.is_first_on_node = self.nodes.index(self.nodes[mesh.rank]) == mesh.rank
        self._rank, self._secret = mesh.rank, secret
        self._server = PeerServer(own, secret) if self.peers[mesh.rank] is not None else None
        self._addresses: list[Address] = gather_json(mesh, self._server and self._server.address)
        self._connections: dict[int, Peer] = {}

    def is_here(self, rank: int | None) -> bool:
        return rank is not None and self.nodes[rank] == self.nodes[self._rank]

    def peer(self, rank: int) -> Peer:
        if rank not in self._connections:
            host, port = self._addresses[rank]
            self._connections[rank] = Peer((host, port), self._secret)
        return self._connections[rank]

    def try_peer(self) -> str | None:
        """Why this rank's copies could not reach it."""
        try:
            if (peer := self.peers[self._rank]) is not None:
                self.peer(peer)
        except OSError as error:
            where = "{} at {}, port {}".format(self.hosts[peer or 0], *self._addresses[peer or 0])
            return f"{self.hosts[self._rank]} cannot reach {where} ({error}). Let the nodes reach each other's ports"
        return None

    def read(self, holder: int, slot: str, span: range) -> bytes:
        return (self.slots if self.is_here(holder) else self.peer(holder)).read(slot, span)

    def hang_up(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()

    def release(self) -> None:
        """Once no rank needs it."""
        self.hang_up()
        if self._server:
            self._server.shutdown()
            self._server.server_close()
        self.slots.keep_only(set())
        self.slots.keeper.close()


def open_memory_tier(
    job: Job, context: RankContext, mesh: Mesh, trainer: Trainer, folder: RunFolder
) -> tuple[MemoryTier | None, Finding | None]:
    """All ranks call this. It also gives what is to be said of the tier."""
    settings = job.config.checkpoint
    if settings.memory is False:
        return None, None
    if mesh.rank == 0:
        is_wanted = settings.memory is True or was_in_use(folder)
        is_wanted = is_wanted or uses_memory_tier(job.config, job.source.spec, job.prediction, History.of(folder))
        context.store.set("memory secret", secrets.token_hex(SECRET_BYTES // 2) if is_wanted else "")
    if not (secret := context.store.get("memory secret")):
        return None, None
    own, seat = _take_seat(context, 4 * sum(len(part.values) for part in saved_parts(trainer)))
    seats = [_Seat(*fields) for fields in gather_json(mesh, seat)]
    needs = _needs(seats)
    # The copy from which storage is written is yet to be made.
    staged: Counter[str] = Counter()
    for each in seats:
        staged[each.node] += each.shard_bytes * (settings.every != "never")
    problems = [each.problem for each in seats if each.problem] or [
        f"it needs {format_bytes(needs[each.node])} of host memory on {each.host}, where "
        f"{format_bytes(max(0, each.room_bytes - staged[each.node]))} can be had. Spread the job over more nodes"
        for each in seats
        if needs[each.node] + staged[each.node] > each.room_bytes
    ]
    tier = MemoryTier(mesh, own, seats, secret) if own and not problems else None
    if tier and (problems := [each for each in gather_json(mesh, tier.try_peer()) if each]):
        tier.release()
    elif problems and own:
        own.keep_only(set())
        own.keeper.close()
    if problems and settings.memory is True:
        raise InputError(f"checkpoint.memory=true cannot be met: {problems[0]}, or set checkpoint.memory=false.")
    if problems or not tier:
        return None, Finding(
            "memory_tier_off", "warning", f"A tier in memory would pay, and is not used: {problems[0]}."
        )
    where = "of its node and of another" if len(needs) > 1 else "of this one node, and so does not outlast the node"
    message = f"The state is also kept in the memory {where}. That takes {format_bytes(max(needs.values()))} a node."
    return tier, Finding("memory_tier", "info", message)


def was_in_use(folder: RunFolder) -> bool:
    """By an attempt that was cut short, and that this one follows."""
    events = folder.read_events()
    said = latest(events, "start", "memory_tier")
    return is_a_restart(events) and said is not None and said.kind == "memory_tier"


def uses_memory_tier(config: RunConfig, model: ModelSpec, prediction: Priced, history: History = _NEW_RUN) -> bool:
    """By the planner's arithmetic."""
    settings, devices, step_s = config.checkpoint, prediction.layout.devices, prediction.step_time_s
    mtbf_s = job_mtbf_s(settings, devices, history.failures, history.trained_s)
    return plan_saving(settings, model.saved_bytes, devices, mtbf_s, step_s, config.train.steps * step_s).uses_memory


def _take_seat(context: RankContext, shard_bytes: int) -> tuple[Slots | None, _Seat]:
    host = socket.gethostname()
    if context.keeper is None:
        return None, _Seat(host, "", 0, 0, _NO_KEEPER)
    try:
        keeper = Keeper(context.keeper)
    except OSError as error:
        return None, _Seat(host, "", 0, 0, f"on {host}, {error.strerror}. See that node's log")
    room = int(_USABLE_SHARE * slots.available_bytes()) + sum(keeper.sizes().values())
    return Slots(keeper), _Seat(host, keeper.identity, shard_bytes, room, None)


def _needs(seats: Sequence[_Seat]) -> Counter[str]:
    """By node: both sides of its ranks' shards, and of those that it keeps for another."""
    needs: Counter[str] = Counter()
    for seat, peer in zip(seats, choose_peers([seat.node for seat in seats]), strict=True):
        for node in [seat.node] if peer is None else [seat.node, seats[peer].node]:
            needs[node] += 2 * seat.shard_bytes
    return needs
