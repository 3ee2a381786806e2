"""torchao's NF4 on saved weights. Importing this does not import torchao.

Users call nothing here. A recording follows torchao's other conversions as they are.
"""

from shardinit.integrations.torchao.nf4 import GATES
