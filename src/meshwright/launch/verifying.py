"""`verify`, from the launcher's side: resolve the job, cut it to what one device can run, and compare."""

from functools import partial

from meshwright.kernels.device import make_deterministic
from meshwright.launch.ranks import Ranks
from meshwright.launch.training import agreed_job
from meshwright.notices import tell
from meshwright.spec.settings import RunConfig
from meshwright.trainer.job import Job
from meshwright.trainer.rank_context import RankContext
from meshwright.trainer.verification import Verification
from meshwright.trainer.verification_scope import Scope, choose_scope
from meshwright.trainer.verification_verdict import Verdict


def verify_on(ranks: Ranks, config: RunConfig) -> tuple[Job, Scope, Verdict | None]:
    """The leader has the verdict."""
    job = agreed_job(config, ranks)
    scope = choose_scope(job.request, job.layout)
    ranks.agree_on("the part of the job that fits one device", repr(scope))
    if ranks.is_leader and ranks.count == 1:
        tell("warning: one rank splits nothing. Set layout.tp, .cp, .pp or .dp, or give --nproc.")
    text = ranks.run(partial(_verify, job, scope))
    return job, scope, Verdict.from_json(text) if ranks.is_leader else None


def _verify(job: Job, scope: Scope, context: RankContext) -> str | None:
    if job.config.train.deterministic:
        make_deterministic(context.device.type)
    verdict = Verification(job, scope, context).run()
    return verdict.to_json() if verdict else None
