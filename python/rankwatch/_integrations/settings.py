"""Whatever shapes the result of a trainer's run, so that a save of another run is refused."""

import contextlib
import hashlib
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

import torch

from .._state.compare import weights
from .._state.compare.settings import Settings, fields_of, is_incidental, is_limit, plain
from .sharding import engine_of

#: Training arguments that say what is logged, evaluated or saved, or how fast it goes.
_FREE_ARGUMENTS = re.compile(
    r"(^|_)(eval|save|hub|ddp|checkpointing|trackio|cache|num_proc|generation|generate)($|_)"
    r"|(^|_)(dir|path|folder|root|file|(?<!eos_)(?<!pad_)token|api_key|password|secret)$"
    r"|^(do_(train|predict)|include_(num_input_tokens_seen|for_metrics)|skip_memory_metrics"
    r"|prediction_loss_only|enable_jit_checkpoint|use_cpu|ignore_data_skip|parallelism_config"
    r"|restore_callback_states_from_checkpoint|dataloader_(prefetch_factor|multiprocessing_context)"
    r"|deepspeed|fsdp|fsdp_config|(val|test)_batch_size)$"
)
#: These may change rounding or what workers draw, and often follow from the machine.
_MINOR_ARGUMENTS = re.compile(
    r"torch_compile|liger|^(tf32|full_determinism|average_tokens_across_devices)$"
    r"|^dataloader_(num|persistent)_workers$"
)
_FREE_CONFIG = re.compile(
    r"_version$|name_or_path$|^(use_cache|architectures|inference_mode|revision|auto_mapping"
    r"|return_dict|output_attentions|output_hidden_states|_commit_hash)$"
)
_LIGHTNING = ("precision", "gradient_clip_val", "gradient_clip_algorithm", "overfit_batches")
_SAMPLES = 32


def of_huggingface(trainer: Any) -> tuple[Settings, Settings]:
    """The settings, and the limits."""
    found: Settings = {}
    limits: Settings = {}
    for name, value in (fields_of(trainer.args) or {}).items():
        if is_limit(name) or _MINOR_ARGUMENTS.search(name):
            limits[name] = plain(value)
        elif not _FREE_ARGUMENTS.search(name) and not is_incidental(name):
            found[name] = plain(value)
    for callback in trainer.callback_handler.callbacks:
        limits |= _named("", callback, "early_stopping_patience", "early_stopping_threshold")
    if not trainer.args.load_best_model_at_end and "early_stopping_patience" not in limits:
        found |= {"metric_for_best_model": None, "greater_is_better": None}
    found["the dataset's length"] = _length(trainer.train_dataset)
    found["the data"] = _digest([trainer.train_dataset])
    found |= _named("data_collator.", trainer.data_collator, "mlm", "mlm_probability", "max_length")
    _add_deepspeed(engine_of(trainer.model_wrapped), found, limits)
    return found | _of_model(trainer.model), limits


def of_lightning(trainer: Any) -> tuple[Settings, Settings]:
    """The settings, and the limits."""
    module, loaders = trainer.lightning_module, trainer.fit_loop._combined_loader.flattened
    found = _named("", trainer, *_LIGHTNING, "accumulate_grad_batches")
    found |= {"the module": type(module).__name__, "the seed": os.environ.get("PL_GLOBAL_SEED")}
    limits = _named("", trainer, "max_steps", "max_epochs", "min_steps", "min_epochs")
    limits |= _named("", trainer, "limit_train_batches")
    for callback in trainer.callbacks:
        if hasattr(callback, "stopping_threshold"):
            limits |= _named("early stopping.", callback, "monitor", "patience", "min_delta")
    for prefix, owner in (("hparams", module), ("datamodule", trainer.datamodule)):
        for name, value in _flat(prefix, getattr(owner, "hparams_initial", {})).items():
            if is_limit(name):
                limits[name] = value
            elif not is_incidental(name) and not _FREE_ARGUMENTS.search(name.rpartition(".")[2]):
                found[name] = value
    for number, config in enumerate(trainer.lr_scheduler_configs):
        found |= _named(f"scheduler {number}.", config, "interval", "frequency", "monitor")
    # A loader that is made anew for some epochs depends on the epoch that the script starts at.
    if not trainer.reload_dataloaders_every_n_epochs:
        sizes = []
        for number, loader in enumerate(loaders):
            with contextlib.suppress(TypeError, AttributeError):
                sizes.append([len(loader.dataset), loader.batch_size])
            found |= _named(f"loader {number}.", loader, "drop_last")
            found[f"loader {number}.shuffle"] = _shuffles(getattr(loader, "sampler", None))
        found["each dataset's length and batch size"] = sizes
        found["the data"] = _digest([getattr(loader, "dataset", None) for loader in loaders])
    _add_deepspeed(engine_of(trainer.strategy.model), found, limits)
    return found | _of_model(module), limits


def _add_deepspeed(engine: Any, found: Settings, limits: Settings) -> None:
    """What its config says of the result. The optimizer shows its own settings."""
    if engine is None:
        return
    found |= {
        "deepspeed.stage": plain(engine.zero_optimization_stage()),
        "deepspeed.gradient_clipping": plain(engine.gradient_clipping()),
        "deepspeed.data_types": plain(engine.get_data_types()),
        "deepspeed.loss_scale": plain(engine.loss_scale()),
        "deepspeed.optimizer": type(engine.optimizer.optimizer).__name__,
    }
    for name, value in _flat("deepspeed.scheduler", engine.scheduler_params() or {}).items():
        (limits if is_limit(name) else found)[name] = value


def _named(prefix: str, owner: Any, *names: str) -> Settings:
    return {prefix + name: plain(getattr(owner, name)) for name in names if hasattr(owner, name)}


def _flat(prefix: str, config: Any, depth: int = 4) -> Settings:
    if (fields := fields_of(config) if depth else None) is None:
        return {prefix: plain(config)}
    found: Settings = {}
    for key, value in fields.items():
        # An entry more or less in one of these is a change, and no matter of versions.
        is_whole = str(key).endswith(("_pattern", "_kwargs", "_scaling"))
        if not _FREE_CONFIG.search(str(key)):
            found |= _flat(f"{prefix}.{key}", value, 0 if is_whole else depth - 1)
    return found


def _of_model(model: Any) -> Settings:
    found: Settings = {"the trained parameters": sum(p.requires_grad for p in model.parameters())}
    seen: set[int] = set()
    for path, module in model.named_modules(prefix="model"):
        # Compiling, checkpointing and FSDP1 wrap modules, and change no result.
        path = re.sub(r"\._(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)", "", path)
        adapters = vars(module).get("peft_config")
        configs = {"config": vars(module).get("config")}
        configs |= {f"adapter {name}": one for name, one in _as_dict(adapters).items()}
        for name, config in configs.items():
            if config is not None and id(config) not in seen:
                seen.add(id(config))
                as_dict = config.to_dict() if hasattr(config, "to_dict") else config
                found |= _flat(f"{path}.{name}", as_dict)
        if type(module).__module__.startswith("torch.nn.modules"):
            found[f"{path}.class"] = type(module).__name__
            for name in getattr(module, "__constants__", ()):
                # Sizes may follow from the world size, and loading checks them.
                if isinstance(value := getattr(module, name, None), float | str):
                    found[f"{path}.{name}"] = plain(value)
    return found


def _as_dict(value: Any) -> Mapping[Any, Any]:
    return value if isinstance(value, Mapping) else {}


def _shuffles(sampler: Any) -> bool:
    """Lightning swaps the sampler for a distributed one, where there are several ranks."""
    return bool(getattr(sampler, "shuffle", isinstance(sampler, torch.utils.data.RandomSampler)))


def _length(dataset: Any) -> int | None:
    with contextlib.suppress(TypeError):
        return len(dataset)
    return None


def _digest(datasets: list[Any]) -> str | None:
    # A dataset can hold anything, and one that cannot be looked into is no reason not to train.
    with contextlib.suppress(Exception):
        return hashlib.sha256(repr(_glance(datasets, 8)).encode()).hexdigest()[:12]
    return None


def _glance(data: Any, depth: int) -> Any:
    """Samples of what a dataset holds in memory. Its `__getitem__` may draw, or take long."""
    numpy, arrow = sys.modules.get("numpy"), sys.modules.get("datasets.arrow_dataset")
    if isinstance(data, str | os.PathLike):
        # Data is often copied to a folder of the job's own.
        return os.path.basename(data) if os.path.isabs(data) else str(data)
    if not depth:
        return plain(data, 0)
    if weights.is_readable(data) or (numpy and isinstance(data, numpy.ndarray)):
        return _glance(_rows(data), depth - 1) if data.ndim else plain(data, 0)
    if arrow and isinstance(data, arrow.Dataset):
        table = data.with_format("arrow")
        return [_glance(table[row].to_pylist(), depth - 1) for row in _spread(len(data))]
    if isinstance(data, list | tuple):
        return [_glance(data[row], depth - 1) for row in _spread(len(data))]
    if isinstance(data, Mapping):
        keys = sorted(data, key=str)
        return [_glance(data[keys[row]], depth - 1) for row in _spread(len(keys))]
    if isinstance(data, torch.utils.data.Subset):
        return _glance(data.dataset, depth - 1)
    if hasattr(data, "__getitem__") and (length := _length(data)) and hasattr(data, "__dict__"):
        held = (value for name, value in vars(data).items() if "cache" not in name.lower())
        return [_glance(value, depth - 1) for value in held if _holds_samples(value, length)]
    return data if isinstance(data, bytes) else plain(data, 0)


def _holds_samples(value: Any, length: int) -> bool:
    if isinstance(value, Mapping | tuple | list) and 0 < len(value) < min(length, 16):
        inner = value.values() if isinstance(value, Mapping) else value
        return all(_holds_samples(one, length) for one in inner)
    is_array = len(getattr(value, "shape", ())) > 0 or isinstance(value, torch.utils.data.Dataset)
    return is_array or (not isinstance(value, str) and _length(value) == length)


def _rows(array: Any) -> list[Any]:
    """A few numbers from all over an array, which may be a huge one on disk."""
    if array.ndim == 1:
        return list(array[list(_spread(len(array)))].tolist())
    rows = (array[row].reshape(-1) for row in _spread(len(array)))
    return [_rows(row) for row in rows]


def _spread(length: int) -> range:
    return range(0, length, -(-length // _SAMPLES) or 1)
