"""What `task.adapt_prompts` does to prompts, each under the name by which a stored run records it."""

import re

IDENTITY_KEY = "task.adaptations"
ADAPTATIONS = {
    "columns": "facts or options from other columns are added to the prompt",
    "system_column": "a column gives the system prompt",
    "options_column": "the column chat_template_kwargs reaches the chat template",
    "transform": "the data set's transform is applied",
    "rendered": "a prompt that holds its chat template is sent as it is",
    "continued": "a closing assistant message is continued",
    "folded": "what the chat template would drop is put into the user's message",
    "template_file": "the processor's chat template is used",
    "end_of_turn": "a reply stops where the chat template ends a turn",
}

TEMPLATE_OPENING = re.compile(
    r"\s*+(?:<s>|<bos>)?\s*+"
    r"(?:<[|\uff5c](?:im_start|begin.of.(?:text|sentence)|start(?:_header_id)?|user|system)[|\uff5c]>"
    r"|<start_of_turn>|\[INST\])",
    re.IGNORECASE,
)
"""How a prompt begins in the chat templates of well-known families."""
