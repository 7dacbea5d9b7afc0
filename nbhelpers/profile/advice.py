"""From a profile to a parameter worth trying."""

import pandas as pd

from nbhelpers.profile.events import per_step

KINDS = {  # an operator is of the first kind that its name fits
    "linear layers": "linear|Fully Connected",
    "quantizing inputs": "choose_qparams|Convert",
    "attention": "sdpa|cache|Batch Matrix|Softmax",
    "bookkeeping": "remainder|ETVK_",
    "small operators": "",
}
ON_A_GPU = {
    "linear layers": (
        "Try group_size = 128 in notebook 2, if that divides the model's widths; Vulkan takes none "
        "larger. With calibrated, try fp16 = True, or the least max_megabytes."
    ),
    "quantizing inputs": (
        "tutorial measures every layer's inputs. lean does so only in prefill, and calibrated for "
        "fewer layers. quantization = '4w' never does, though its prefill can be slower."
    ),
    "attention": "It grows with the text. Try a shorter prompt, or calibrated with fp16 = True.",
    "bookkeeping": "Much of it is the tracing. Time the plain runner, in notebook 7.",
    "small operators": (
        "Each costs a dispatch. lean and calibrated make fewer than tutorial, and no parameter "
        "removes the rest. Compare backend = 'xnnpack', which has no dispatches."
    ),
}
ON_A_CPU = {
    "linear layers": "These should lead. Try other cpu_threads, or a lower max_megabytes.",
    "quantizing inputs": "The integer kernels need this, and no parameter removes it.",
    "attention": (
        "It grows with the text, so try a shorter prompt. calibrated has the fastest prefill, "
        "unless kv_cache = 'int8' or a very long context gives it upstream's attention."
    ),
    "bookkeeping": "Much is the tracing, and threads that wait. Compare cpu_threads of 1, 2 and 4.",
    "small operators": (
        "calibrated hands most of them to XNNPACK, and lean and tutorial fewer. prompt_cache and "
        "json_schema each add some to every call. Compare them in notebook 7."
    ),
}


def by_kind(events: pd.DataFrame) -> pd.DataFrame:
    """`per_step`, by each operator's kind of work."""
    fits = {kind: events["operator"].str.contains(pattern) for kind, pattern in KINDS.items()}
    first_fit = pd.DataFrame(fits).idxmax(axis="columns")
    return per_step(events.assign(kind=first_fit), "kind")


def what_to_try(events: pd.DataFrame) -> pd.DataFrame:
    """The three costliest kinds of work, each with its share of the time and a lead."""
    ms = by_kind(events)
    shares = (ms / ms.sum()).head(3)
    leads = ON_A_GPU if events["shader"].notna().any() else ON_A_CPU
    return shares.map("{:.0%}".format).assign(advice=shares.index.map(leads))
