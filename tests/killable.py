"""`python -m tests.killable COMMANDS`: run each, and die in the last one if its folder is new.

The kill comes in the first step that has a checkpoint behind it, of the run or of a stage.
"""

import json
import os
import signal
import sys
from pathlib import Path

import jax

from reasonjax.checkpoint import Checkpoints
from reasonjax.cli import main
from reasonjax.loop import steps
from reasonjax.sharding import hosts


def die_soon():
    learn, save, saved = steps.learn, Checkpoints.save, []

    def saving(self, *arguments):
        save(self, *arguments)
        saved.append(self)

    def dying(model, state, method, experience, settings, step):
        if step and saved:
            saved[-1].wait()
            hosts.together(lambda: None)
            os.kill(os.getpid(), signal.SIGKILL)
        return learn(model, state, method, experience, settings, step)

    steps.learn, Checkpoints.save = dying, saving


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)  # compiling is nearly all the time
    *commands, last = json.loads(sys.argv[1])
    is_new = not Path(last[-1]).exists()
    for command in commands:
        main(command)
    if is_new:
        die_soon()
    main(last)
