"""A Transformers model, which is validated from its settings before any weight is loaded."""

import io
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stderr
from functools import cached_property
from typing import Any, Literal
lazy from unittest.mock import patch

import torch
from torch import nn
lazy import transformers
lazy from transformers.models.auto import modeling_auto

from uqcli.config.types import ComputeDtype
from uqcli.errors import InputError, format_count, format_list
from uqcli.io.dtypes import get_dtype_name
from uqcli.pretrained.files import ModelFiles
from uqcli.pretrained.library import build_remote_code_error, require_packages, wrap_model_errors
from uqcli.pretrained.upcasting import find_half_dtype, upcast_network
lazy from uqcli.pretrained.gguf_reader import FastGGUFReader

type Task = Literal[
    "causal language model", "text classifier", "token classifier", "image classifier"
]

DEFAULT_CONTEXT = 512
_CLASS_SUFFIXES: dict[Task, str] = {
    "causal language model": "ForCausalLM",
    "text classifier": "ForSequenceClassification",
    "token classifier": "ForTokenClassification",
    "image classifier": "ForImageClassification",
}
_LOAD_FIX = "Check that from_pretrained of your Transformers release can load it."


class PretrainedModel:
    """Holds the config and the preprocessing. The caller of `load_network` owns the weights."""

    def __init__(
        self, name: str, files: ModelFiles, dtype: ComputeDtype | None, device: str
    ) -> None:
        self.name, self.files, self.device = name, files, device
        self._options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
        if files.gguf_file:
            require_packages(name, "gguf", "accelerate")
            self._options["gguf_file"] = files.gguf_file
        self.config = self._load_part("AutoConfig")
        self.task = self._detect_task()
        stored_dtype = get_dtype_name(self.config.dtype or torch.float32)
        self.dtype: str = dtype or ("float32" if device == "cpu" else stored_dtype)

    @property
    def has_token_rows(self) -> bool:
        return self.task in ("causal language model", "token classifier")

    @property
    def is_multilabel(self) -> bool:
        return bool(self.config.problem_type == "multi_label_classification")

    @property
    def class_count(self) -> int:
        is_language_model = self.task == "causal language model"
        return int(
            self.config.get_text_config().vocab_size
            if is_language_model
            else self.config.num_labels
        )

    @property
    def class_names(self) -> Sequence[str]:
        """Empty if the config has only the placeholders LABEL_0, LABEL_1 and so on."""
        if self.task == "causal language model" or self.class_count == 1:
            return ()
        names = [str(name) for _, name in sorted(self.config.id2label.items())]
        return () if all(name == f"LABEL_{i}" for i, name in enumerate(names)) else names

    @cached_property
    def tokenizer(self) -> Any:
        return self.load_tokenizer()

    def load_tokenizer(self) -> Any:
        """Load the tokenizer, without retaining it."""
        if not self.files.has_tokenizer:
            raise InputError(
                f"{self.name} has no tokenizer files.",
                "Save them in the same directory, with tokenizer.save_pretrained.",
            )
        return self._load_part("AutoTokenizer", config=self.config)

    def load_image_processor(self) -> Any:
        """Load the image processor. The backend is fixed, since each resizes differently."""
        return self._load_part("AutoImageProcessor", backend="pil")

    def resolve_context(self, requested: int | None) -> int:
        """Return the number of tokens per window or text."""
        limits = [getattr(self.config.get_text_config(), "max_position_embeddings", None)]
        # RoBERTa has two positions more than it accepts tokens.
        limits += [] if self.task == "causal language model" else [self.tokenizer.model_max_length]
        limit = min((int(limit) for limit in limits if limit and limit > 0), default=None)
        if requested and limit and requested > limit:
            raise InputError(
                f"--context {requested} exceeds the {limit:,} positions of {self.name}.",
                f"Use --context {limit} or less.",
            )
        return requested or min(DEFAULT_CONTEXT, limit or DEFAULT_CONTEXT)

    def load_network(self) -> nn.Module:
        """Load the weights onto the device. A weight that the files lack is an error."""
        if self.task == "causal language model" and (self.device, self.dtype) == ("cpu", "float32"):
            with wrap_model_errors(f"load {self.name}", _LOAD_FIX):
                half_dtype = find_half_dtype(self.files.list_weights())
            if half_dtype and upcast_network(network := self._load_weights(half_dtype)):
                return network
        return self._load_weights(getattr(torch, self.dtype))

    def _load_weights(self, dtype: torch.dtype) -> nn.Module:
        options = {} if self.device == "cpu" else {"device_map": self.device}
        network, loading_info = self._load_part(
            f"AutoModel{_CLASS_SUFFIXES[self.task]}",
            config=self.config,
            dtype=dtype,
            # The config could name a kernel on the Hub.
            attn_implementation=None,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
        mismatched = (name for name, *_ in loading_info["mismatched_keys"])
        if names := sorted({*loading_info["missing_keys"], *mismatched}):
            raise InputError(
                f"{self.name} lacks {format_count(len(names), 'weight')} of a {self.task}, which "
                f"would be initialized at random: {format_list(names, 3)}.",
                "Give a model that was trained for this task, and that matches its config.json.",
            )
        network.config.use_cache = network.config.get_text_config().use_cache = False
        return network.eval().requires_grad_(False)  # type: ignore[no-any-return]

    def _load_part(self, class_name: str, **options: Any) -> Any:
        with wrap_model_errors(f"load {self.name}", _LOAD_FIX), ExitStack() as stack:
            # The GGUF loader and some quantizers draw progress bars that no setting disables.
            stack.enter_context(redirect_stderr(io.StringIO()))
            if self.files.gguf_file:
                stack.enter_context(patch("gguf.GGUFReader", FastGGUFReader))
            auto_class = getattr(transformers, class_name)
            return auto_class.from_pretrained(str(self.files.directory), **self._options, **options)

    def _detect_task(self) -> Task:
        config = self.config
        architecture = next(iter(config.architectures or ()), "")
        if config.problem_type == "regression":
            raise InputError(f"{self.name} is a regression model.", "Give a classifier.")
        if getattr(config, "auto_map", None) and not hasattr(transformers, architecture):
            raise build_remote_code_error(f"load {self.name}")
        for task, suffix in _CLASS_SUFFIXES.items():
            if suffix in architecture:
                return task
        # GPT-2 predates the suffix, and multimodal models contain a language model.
        causal_class = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
        is_generative = self.files.gguf_file or architecture.endswith("ForConditionalGeneration")
        if (
            causal_class
            and not config.is_encoder_decoder
            and (is_generative or architecture == causal_class)
        ):
            return "causal language model"
        raise InputError(
            f"{self.name} is a {architecture or config.model_type}, so a head for next tokens or "
            "for classes would be initialized at random.",
            "Give a causal language model, or a classifier of texts, tokens or images.",
        )
