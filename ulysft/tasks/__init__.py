"""What a run learns. Read `base` first. A new task is a file here, and an entry in `TASKS`."""

from ulysft.tasks.base import Task
from ulysft.tasks.dpo import Dpo
from ulysft.tasks.pretrain import Pretrain
from ulysft.tasks.reward import Reward
from ulysft.tasks.sft import Sft

TASKS: dict[str, Task] = {"sft": Sft(), "pretrain": Pretrain(), "reward": Reward(), "dpo": Dpo()}
