"""Plan, train, resume on another layout, and export, on two CPU ranks: `python examples/python_api.py [FOLDER]`."""

import json
import sys
from pathlib import Path

import meshwright

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/python-api")
config = meshwright.RunConfig(
    model={"source": "tiny"},
    # Any text will do. This is the source of a module that every Python has.
    data={"train": json.decoder.__file__, "seq_len": 32},
    train={"steps": 5},
    optimizer={"lr": 3e-3, "schedule": "constant"},
    run={"dir": folder / "run", "device": "cpu"},
)

# Planning is arithmetic, and needs no GPU.
large = config.replace(model={"source": "llama3-8b"}, data={"seq_len": 8192}, train={"global_batch": 128})
best = meshwright.plan(large, "dgx-h100", devices=8).layouts[0]
print(f"Llama 3 8B on 8 H100s: tp={best.tp} cp={best.cp} pp={best.pp} dp={best.dp}, a predicted MFU of {best.mfu:.0%}")

try:
    first = meshwright.train(config.replace(layout={"tp": 2}))
    print(f"Step {first.step} at tp=2: loss {first.loss:.3f}")

    # The same run.dir resumes, on any layout.
    second = meshwright.train(config.replace(train={"steps": 10}, layout={"pp": 2}))
    print(f"Step {second.step} at pp=2: loss {second.loss:.3f}")

    exported = meshwright.export(second.run_dir, folder / "step-5", step=5)
    print(f"transformers can load {second.model_dir} and {exported.model_dir}")
except (meshwright.InputError, meshwright.RunError) as error:
    sys.exit(f"error: {error}")
