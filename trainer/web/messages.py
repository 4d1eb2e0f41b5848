"""Words errors for the page, which has labelled fields where the commands have flags."""

import re

from beam_pipelines.core.normalizers.normalizer import MASK
from trainer.prediction.mask_filler import NO_MASK
from trainer.web.commands import as_user_error

FIELD_LABELS = {
    "name": "Name",
    "input": "Files",
    "text_field": "Text column",
    "time_field": "Time column",
    "date_order": "Date order",
    "base_model": "Start from",
    "keep_languages": "Keep languages",
    "exclude": "Test sets to leave out",
    "model_dir": "Name",
    "layout": "The files hold",
    "profile": "Normalization",
    "language": "Hashtag language",
    "tokenizer": "Tokenizer",
    "eval_fraction": "Eval share",
    "vocab_size": "Vocabulary limit",
    "max_seq_length": "Tokens in a row",
    "dedup": "Duplicates",
    "encoding": "Encoding",
    "data": "Dataset",
    "model": "Preset",
    "layers": "Layers",
    "heads": "Heads",
    "width": "Width",
    "context": "Context",
    "dropout": "Dropout",
    "bias": "Bias",
    "random_seed": "Seed",
    "num_train_steps": "Steps",
    "num_train_epochs": "Epochs",
    "train_batch_size": "Batch",
    "gradient_accumulation_steps": "Accumulation",
    "learning_rate": "Learning rate",
    "min_learning_rate": "Final rate",
    "num_warmup_steps": "Warm-up steps",
    "schedule": "Rate decay",
    "weight_decay": "Weight decay",
    "log_steps": "Log every",
    "save_checkpoints_steps": "Checkpoint every",
    "init_checkpoint": "Start from",
    "freeze_layers": "Frozen layers",
    "adapter_rank": "Adapter rank",
    "train_file": "Labelled table",
    "eval_file": "Validation table",
    "test_file": "Test table",
    "label_field": "Label columns",
    "folds": "Folds",
    "cross_fitted": "Cross-fitted",
    "teacher": "Teacher",
    "max_posts": "Posts",
    "size": "Size",
    "by": "Group by",
    "pick": "Pick",
    "time_zone": "Time zone",
    "labels": "Filled sheets",
    "sheet": "Sheet",
    "other_sheet": "Compare with",
    "classes": "Classes",
    "text": "Text",
    "num_samples": "Samples",
    "max_new_tokens": "Length",
    "temperature": "Temperature",
    "top_k": "Top-k",
    "num_beams": "Beams",
    "data_folder": "Data folder",
    "model_folder": "Model folder",
    "device": "Device",
    "precision": "Precision",
}

# By `UserError.code`, these replace messages whose advice cannot be followed on the page.
_PAGE_MESSAGES = {
    NO_MASK: f"There is nothing to fill. Write {MASK} in place of a word.",
}

# The commands give this advice in words that no field has.
_PAGE_ADVICE = {
    r"give --time_field=:dmy or --time_field=:mdy \(.*?\)": "choose its --date_order",
    r"give --device=cpu": "choose --device=cpu in Settings",
    r"(?<=[Nn]ame a new) --model_dir": " model in --name",
}

_FLAG = re.compile(r"(?<![\w/'-])--(?P<name>\w+)(?:=(?P<value>\S*\w))?")


def page_message(error: BaseException) -> str:
    """Returns what the page says about an error: its own message for the code, if it has one."""
    user_error = as_user_error(error)
    return _PAGE_MESSAGES.get(user_error.code or "", str(user_error))


def with_field_labels(message: str) -> str:
    """Replaces flags with their fields' labels, so `--layers=0` becomes `“Layers” = 0`."""

    def label(flag: re.Match[str]) -> str:
        if flag["name"] not in FIELD_LABELS:
            return flag[0]
        quoted = f"“{FIELD_LABELS[flag['name']]}”"
        return f"{quoted} = {flag['value']}" if flag["value"] else quoted

    for pattern, advice in _PAGE_ADVICE.items():
        message = re.sub(pattern, advice, message)
    return _FLAG.sub(label, message)
