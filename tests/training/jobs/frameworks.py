"""The scenarios of all frameworks in one job, since starting processes costs more than running them."""

import gc

import torch.distributed as dist

from training.jobs import with_accelerate, with_lightning, with_trainer
from training.launch import join_process_group, save_results

# Lightning comes first: Accelerate's state is global to the process.
FRAMEWORKS = {"lightning": with_lightning, "accelerate": with_accelerate, "trainer": with_trainer}

if __name__ == "__main__":
    gc.freeze()  # the Trainer collects garbage before each run, which would scan every imported module
    directory = join_process_group()
    save_results({name: module.run_scenarios(directory / name) for name, module in FRAMEWORKS.items()})
    dist.destroy_process_group()
