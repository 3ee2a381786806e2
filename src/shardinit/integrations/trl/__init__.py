"""What `TrainerMixin` changes for TRL's trainers. It imports TRL only for one of those.

All of TRL's constructors do the same three things to models, through the same few functions. So
`hooks.py` replaces those functions, for the thread that builds the trainer, and names no trainer.

| A constructor | Becomes | In |
|---|---|---|
| Loads a model by its name | `defer` of that load | `models.py` |
| Adds tokens or an adapter | `defer` of that edit | `edits.py` |
| Prepares a frozen model | Sharding it as the policy is, and `materialize` | `models.py` |

The *policy* is the model that trains. A *frozen* model is a reference or a reward model.
"""

from shardinit.integrations.trl.hooks import is_from_trl, while_constructing
