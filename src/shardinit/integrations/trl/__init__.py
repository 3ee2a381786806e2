"""What `TrainerMixin` changes while one of TRL's trainers is built.

All of TRL's constructors do the same three things to models, through the same few functions. So
those functions are replaced, for the thread that builds the trainer, and no trainer is named.

| A constructor | Becomes | In |
|---|---|---|
| Loads a model by its name | `defer` of that load | `models.py` |
| Adds tokens or an adapter | `defer` of that edit | `edits.py` |
| Prepares a frozen model | Sharding it as the policy is, and `materialize` | `models.py` |

The *policy* is the model that trains. A *frozen* model is a reference, a reward model or a teacher.
"""

from shardinit.integrations.trl.edits import recorded_adapters
from shardinit.integrations.trl.models import serving_trl
