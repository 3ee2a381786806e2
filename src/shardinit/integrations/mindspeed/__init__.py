"""MindSpeed-MM's job files, as sharding configs.

`translate` turns the `parallel:` and `features:` sections (`schema`) into the flat keys of
`ShardConfig`, and into a `JobDialect` for what only a model or the ranks can decide. `expert_plan`
gives an `ep_forward` its `ep_plan=`. Nothing here imports MindSpeed-MM.
"""

from shardinit.integrations.mindspeed.dialect import expert_plan
from shardinit.integrations.mindspeed.job_files import translate
