"""Kill ranks at random moments, and require the run that was never disturbed, bit for bit.

    make chaos
    make chaos ARGS="--seed 7 --cases 3 4"
    CHAOS_TIMEOUT=30 make chaos    # on a machine so busy that ranks time out by themselves

A case is one run that meets several faults in turn. Most start their ranks by forking, which is
quick. The last ones go through torchrun, which has to recover by itself.
"""

import argparse
import contextlib
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "support"))

from faults import COMMON, EARLY, SCENES, SIGNALS, TIMEOUT, random_fault, survive, undisturbed_run
from jobs import Host, assert_identical, saved_rounds, train
from launching import LAUNCH, Launcher

FORKED = [*SCENES] * 3
RESTARTS = len(SIGNALS)
LAUNCHED = {
    "group": [LAUNCH / "local.sh"],
    "inline": [
        *("torchrun", "--standalone", "--nproc-per-node=2", f"--max-restarts={RESTARTS}"),
        *("-m", "distsgda", "train"),
    ],
}


def forked_case(scene, draw, references):
    if not (references / scene).exists():
        undisturbed_run(scene, references / scene)
    hosts = SCENES[scene][0]
    moments = [EARLY, ["training"], ["saving"], ["training", "saving"]]
    draw.shuffle(moments)
    faults = [random_fault(draw, hosts, choices) for choices in [*moments, ["closing"]]]
    survive(scene, faults, references / scene / "run")
    return [(fault.signal.name, fault.moment) for fault in faults]


def launched_case(shadow, draw):
    """One of each signal, each once the run has got a checkpoint further."""
    settings = [*COMMON, "workers=4", "topology=ring", f"shadow={shadow}", "threads=1"]
    settings += ["rounds=400", "checkpoint_every=20"]
    train(settings, [Host(2, "undisturbed")])
    variables = {"WORKERS": 4, "PROCESSES": 2, "MAX_RESTARTS": RESTARTS}
    with Launcher([*LAUNCHED[shadow], *settings, f"timeout={TIMEOUT}"], **variables) as torchrun:
        for restarts, number in enumerate(draw.sample(SIGNALS, RESTARTS)):
            torchrun.wait_until(lambda n=restarts: torchrun.text().count("resuming") == n)
            before = saved_rounds("run")
            torchrun.wait_until(lambda before=before: saved_rounds("run") != before)
            time.sleep(draw.uniform(0, 0.02))
            draw.choice(torchrun.ranks()).send_signal(number)
        assert torchrun.code() == 0, torchrun.text()
        assert torchrun.text().count("resuming") == RESTARTS, torchrun.text()
    assert_identical("run", "undisturbed/run")
    return [(number.name, "under torchrun") for number in SIGNALS]


def main():
    cases = [*FORKED, *LAUNCHED]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(cases)))
    options, fired = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for case in options.cases:
            scene, draw = cases[case], random.Random(f"{options.seed}/{case}")
            with contextlib.chdir(tempfile.mkdtemp(dir=scratch)):
                if case < len(FORKED):
                    faults = forked_case(scene, draw, Path(scratch))
                else:
                    faults = launched_case(scene, draw)
            story = ", ".join(f"{name} {moment}" for name, moment in faults)
            print(f"case {case} ({scene}): {story}: identical", flush=True)
            fired += faults
    print(f"{len(fired)} faults fired, and all {len(options.cases)} runs came out identical.")
    for names in zip(*fired, strict=True):
        print(", ".join(f"{count} {name}" for name, count in Counter(names).most_common()))


if __name__ == "__main__":
    main()
